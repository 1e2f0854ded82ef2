"""Residual, dropout and layer normalisation."""

import torch
from torch import Tensor

from fastlm.reference.dropout import dropout
from fastlm.spec import wide


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred = x.to(wide(x.dtype))
    centred = centred - centred.mean(-1, keepdim=True)
    centred = centred - centred.mean(-1, keepdim=True)  # what rounding the mean left behind
    normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = normed * weight
    if bias is not None:
        normed = normed + bias
    return normed.to(x.dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    summed = residual + dropout(x, p, seed)
    return layer_norm(summed, weight, bias, eps), summed
