"""`torch.nn.LayerNorm` on the fused kernels."""

import torch
from torch import Tensor, nn

from fastlm.ops.backends import is_little_work
from fastlm.ops.layer_norm import add_layer_norm, layer_norm


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        axes, weight, bias = len(self.normalized_shape), self.weight, self.bias
        alike = weight is None or weight.dtype == input.dtype  # PyTorch's takes few mixtures
        if alike and is_little_work("layer_norm", input, input.numel()):
            return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        if input.is_nested or input.shape[-axes:] != self.normalized_shape:
            return super().forward(input)  # serves nested tensors, and words the error for a wrong shape
        if axes == 1:
            return layer_norm(input, weight, bias, self.eps)
        gain, shift = (None if p is None else p.flatten() for p in (weight, bias))
        return layer_norm(input.flatten(-axes), gain, shift, self.eps).reshape(input.shape)

    def add(self, x: Tensor, residual: Tensor | None, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        """The norm of `residual + dropout(x)` and that sum, in one pass. With no residual the sum is `x`."""
        if residual is None:
            return self(x), x
        return add_layer_norm(x, residual, self.weight, self.bias, self.eps, dropout)
