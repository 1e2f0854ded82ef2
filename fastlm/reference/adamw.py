"""One AdamW update."""

import torch
from torch import Tensor

from fastlm.spec import AdamWSettings, wide


def step(slots: list[tuple[Tensor, ...]], grad_factor: Tensor, settings: AdamWSettings) -> None:
    """Updates each slot: (parameter, gradient, step count, mean, mean square[, AMSGrad's peak mean square]).

    Gradients are read times `grad_factor`, a float64 scalar. If that is NaN, nothing changes.
    """
    lr, beta1, beta2, eps, weight_decay = settings
    skip = grad_factor.isnan()
    for parameter, grad, count, mean, square, *peak in slots:
        dtype = wide(parameter.dtype)
        grad = (grad.double() * grad_factor).to(dtype)
        new_count = count.double() + 1
        new_mean = beta1 * mean.to(dtype) + (1 - beta1) * grad
        new_square = beta2 * square.to(dtype) + (1 - beta2) * grad.square()
        spread = torch.maximum(peak[0], new_square) if peak else new_square
        direction = new_mean / (1 - beta1**new_count) / ((spread / (1 - beta2**new_count)).sqrt() + eps)
        new_parameter = parameter.to(dtype) * (1 - lr * weight_decay) - lr * direction
        updated = (new_parameter, new_count, new_mean, new_square, spread)
        for old, new in zip((parameter, count, mean, square, *peak), updated, strict=False):
            old.copy_(torch.where(skip, old, new))
