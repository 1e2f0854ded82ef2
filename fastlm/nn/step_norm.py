"""Batch normalisation of a recurrent pre-activation, step by step."""

import torch
from torch import Tensor, nn

from fastlm.spec import NORM_EPS, wide

_MOMENTUM = 0.1


class StepBatchNorm(nn.Module):
    """The running statistics of one direction of one layer, shared by all its steps."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros_like(like))
        self.register_buffer("running_var", torch.ones_like(like))

    def reset_parameters(self) -> None:
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def start(self) -> "SequencePass":
        return SequencePass(self)


class SequencePass:
    """Normalises each step over its active rows, then moves the running statistics once for the sequence."""

    def __init__(self, statistics: StepBatchNorm) -> None:
        self._statistics = statistics
        self._rows = 0
        self._mean_sum: Tensor | float = 0.0
        self._var_sum: Tensor | float = 0.0

    def __call__(self, product: Tensor) -> Tensor:
        rows, x = len(product), product.to(wide(product.dtype))
        mean, var = self._statistics.running_mean, self._statistics.running_var
        # A single row has no spread of its own.
        if self._statistics.training and rows > 1:
            var, mean = torch.var_mean(x, dim=0, correction=0)
            self._rows += rows
            self._mean_sum = self._mean_sum + mean.detach() * rows
            self._var_sum = self._var_sum + var.detach() * (rows * rows / (rows - 1))
        return ((x - mean) * torch.rsqrt(var + NORM_EPS)).to(product.dtype)

    def finish(self) -> None:
        if self._rows:
            self._statistics.running_mean.mul_(1 - _MOMENTUM).add_(self._mean_sum * (_MOMENTUM / self._rows))
            self._statistics.running_var.mul_(1 - _MOMENTUM).add_(self._var_sum * (_MOMENTUM / self._rows))
