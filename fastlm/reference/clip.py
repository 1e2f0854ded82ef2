"""The norm of many tensors, and their rescaling."""

import torch
from torch import Tensor


def combine(magnitudes: Tensor, norm_type: float) -> Tensor:
    """The norm of non-negative values, taken relative to the largest so that no power overflows."""
    largest = magnitudes.amax()
    unit = torch.where(largest.isfinite() & (largest > 0), largest, 1)
    return torch.linalg.vector_norm(magnitudes / unit, norm_type) * unit


def norm(tensors: list[Tensor], norm_type: float) -> Tensor:
    """One float64 norm over tensors that share a device."""
    norms = [combine(x.abs().double(), norm_type) for x in tensors if x.numel()]
    return combine(torch.stack([tensors[0].new_zeros((), dtype=torch.float64), *norms]), norm_type)


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies by a float64 scalar if that is below one."""
    factor = torch.where(factor < 1, factor, 1)
    for x in tensors:
        x.copy_(x.to(torch.promote_types(x.dtype, torch.float64)) * factor)
