"""Dropout whose mask is computed again in backward instead of stored."""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, launchers
from fastlm.ops.checks import check_float, check_probability
from fastlm.ops.primitive import as_rows, constant, needs_reference, primitive
from fastlm.reference import dropout as reference


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """A seed from PyTorch's generator for `device`, or None without dropout.

    It stays on the device, so checkpointing restores it and each replay of a CUDA graph renews it.
    """
    check_probability("dropout", p)
    return torch.randint(1 << 62, (), device=device) if p > 0 else None


@primitive
def _dropout(backend: str, x: Tensor, p: float, seed: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    launchers(backend, "dropout").forward(as_rows(x), as_rows(out), p, seed)
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, p: float, seed: Tensor) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.settings = backend, p
        return _dropout(backend, x, p, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, p = ctx.settings
        (seed,) = ctx.saved_tensors
        if needs_reference(grad):
            return None, reference.dropout(grad, p, seed), None, None
        return None, _dropout(backend, grad, p, seed), None, None


def dropout(x: Tensor, p: float) -> Tensor:
    """Zeroes each element with probability `p` and scales the rest by 1 / (1 - p)."""
    seed = draw_seed(p, x.device)
    if seed is None:
        return x
    check_float("input", x)
    backend = choose(x)
    return (
        reference.dropout(x, p, seed)
        if backend == "reference"
        else _Dropout.apply(backend, x, constant(p), seed)
    )
