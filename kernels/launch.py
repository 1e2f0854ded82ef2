"""Launching on the tensors' own GPU, and what launch tables need to know about it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Row = TypeVar("_Row")


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    shared_bytes: int  # the most shared memory that one program can have
    processors: int


# An A100, an A10, an H100 and a B200. Launch tables are keyed by these capabilities.
CHIPS = {
    80: Chip(80, 163 * 1024, 108),
    86: Chip(86, 99 * 1024, 72),
    90: Chip(90, 227 * 1024, 132),
    100: Chip(100, 227 * 1024, 148),
}
# Answers for tensors that are not on a GPU. It has few processors so that small inputs take every path.
stand_in = CHIPS[90]._replace(processors=2)


@functools.cache
def _gpu(index: int) -> Chip:
    gpu = torch.cuda.get_device_properties(index)
    shared_bytes = getattr(gpu, "shared_memory_per_block_optin", gpu.shared_memory_per_block)  # not on ROCm
    return Chip(10 * gpu.major + gpu.minor, shared_bytes, gpu.multi_processor_count)


def chip_of(x: Tensor) -> Chip:
    return _gpu(x.get_device()) if x.is_cuda else stand_in


def table_row(table: Mapping[int, _Row], chip: Chip) -> _Row:
    """The row of the newest listed architecture that asks no more of `chip` than it has; else sm_86's."""
    if chip.capability in table:
        return table[chip.capability]
    fitting = (x for x in table if x <= chip.capability and CHIPS[x].shared_bytes <= chip.shared_bytes)
    return table[max(fitting, default=86)]


def dot_precision(dtype: torch.dtype) -> str:
    """tl.dot's `input_precision`: TF32 only where PyTorch's own products may use it."""
    return (
        "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    )


def ceil_div(count: int, size: int) -> int:
    """triton.cdiv, without the microseconds that its wrapper costs on the host."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **options: Any) -> Any:
    """Runs `kernel` on the device of its first argument and on that device's current stream.

    Returns Triton's compiled kernel; None under the interpreter, and for an empty grid, which runs nothing.
    """
    if 0 in grid:
        return None
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return kernel[grid](first, *args, **options)
    return kernel[grid](first, *args, **options)
