"""Argument checks that ops share. They run before any pointer reaches a kernel."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_float(name: str, x: Tensor, axes: int | None = None) -> None:
    """`x` is a dense floating-point tensor with `axes` axes, or by default at least one."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS or x.layout != torch.strided or x.is_nested:
        found = f"a {x.layout} tensor of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a dense float32, bfloat16, float16 or float64 tensor, not {found}")
    if x.dim() == 0 or (axes is not None and x.dim() != axes):
        raise ValueError(f"{name} must have {axes or 'one or more'} axes, not shape {tuple(x.shape)}")


def same_device(a: Tensor, b: Tensor) -> bool:
    return (a.is_cpu and b.is_cpu) or a.device == b.device  # `device` builds an object each time


def check_like(
    name: str, x: Tensor | None, shape: tuple[int, ...], main: Tensor, dtypes: tuple[torch.dtype, ...] = ()
) -> None:
    """`x`, if given, has this shape, `main`'s device, and one of `dtypes` (by default `main`'s)."""
    if x is None:
        return
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(x.shape)}")
    if x.dtype not in (dtypes or (main.dtype,)):
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes or (main.dtype,)))}, not {x.dtype}")
    if not same_device(x, main):
        raise ValueError(f"{name} must be on {main.device}, like the input, not on {x.device}")


def check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {p}")
