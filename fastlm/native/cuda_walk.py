"""The C++ loop through time for GPUs, and the check that lets it launch a Triton kernel without Triton."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm import _C

STEP_PARAMETERS = 9  # the length of StepParameters in csrc/cuda_walk.h
_SCRATCH_POINTERS = 2  # Triton appends these, null unless the kernel asks for scratch memory
_SPECIAL_LAUNCHES = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)

DirectLaunch = tuple[int, int, int, int, int, list[int]]
# (phase, grid, step parameters): launches through Triton, and may say how to do so directly from then on.
TritonLaunch = Callable[[int, list[int], list[int]], DirectLaunch | None]


@functools.cache
def driver_launch() -> int | None:
    """The address of cuLaunchKernel, or None without NVIDIA's driver."""
    try:
        return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def _leaves(values: Any) -> list[Any]:
    return [leaf for x in values for leaf in (x if isinstance(x, tuple) else (x,))]


@functools.cache
def _declared(kernel: Any) -> list[bool] | None:
    """Which of a compiled kernel's parameters are pointers; None unless all are plain 64-bit values."""
    metadata = kernel.metadata
    if metadata.target.backend != "cuda" or metadata.num_ctas != 1:
        return None
    if any(getattr(metadata, name) for name in _SPECIAL_LAUNCHES):
        return None
    types = [x for x in _leaves(kernel.src.signature.values()) if x != "constexpr"]
    entry = re.search(r"\.entry\s+\w+\(([^)]*)\)[^{]*?\.reqntid\s+(\d+)(?:, 1, 1)?\s*\n", kernel.asm["ptx"])
    if entry is None or int(entry[2]) != 32 * metadata.num_warps:
        return None
    declared = entry[1].split(",")
    expected = (
        len(declared) == len(types) + _SCRATCH_POINTERS
        and all(re.fullmatch(r"\s*\.param \.[ub]64 [^\[]*", x) for x in declared)
        and all(x == "i64" or x.startswith("*") for x in types)
    )
    return [x != "i64" for x in types] if expected else None


def direct_launch(kernel: Any, arguments: Sequence[Any], launch: int, stream: int) -> DirectLaunch | None:
    """How to repeat a launch of `kernel`, given its run-time `arguments` after the step's.

    None if they are not exactly the parameters that the kernel declares.
    """
    values = [x for x in _leaves(arguments) if x is not None]
    try:
        if _declared(kernel) != [False] * STEP_PARAMETERS + [isinstance(x, Tensor) for x in values]:
            return None
        function, threads, shared = kernel.function, 32 * kernel.metadata.num_warps, kernel.metadata.shared
    except (AttributeError, KeyError):  # a Triton that describes its kernels in another way
        return None
    parameters = [x.data_ptr() if isinstance(x, Tensor) else x for x in values] + [0] * _SCRATCH_POINTERS
    return (launch, function, stream, threads, shared, parameters) if isinstance(function, int) else None


def walk(
    batch_sizes: Tensor | None,
    steps: int,
    batch: int,
    reverse: list[bool],
    backpropagate: bool,
    tile_rows: int,
    column_tiles: list[int],
    through_triton: TritonLaunch,
) -> None:
    """Launches each phase, of `column_tiles` programs a tile of rows and direction, at every step."""
    address = 0
    if batch_sizes is not None:
        found = (batch_sizes.is_cpu, batch_sizes.dtype, batch_sizes.shape, batch_sizes.is_contiguous())
        if found != (True, torch.int64, (steps,), True):
            raise ValueError(f"batch_sizes must be {steps} contiguous int64 counts on the CPU")
        address = batch_sizes.data_ptr()
    _C.cuda_walk(address, steps, batch, reverse, backpropagate, tile_rows, column_tiles, through_triton)
