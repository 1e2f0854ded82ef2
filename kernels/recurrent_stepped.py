"""A walk through time with one launch for each phase of each step, made by the C++ driver."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fastlm.kernels.launch import ceil_div, chip_of
from fastlm.kernels.recurrent_settings import Phase, stepped_settings
from fastlm.kernels.recurrent_tiles import Layer, Shape, Tile, locate, walks_backwards, weight_panels
from fastlm.native import cuda_walk
from fastlm.spec import Cell, Walk

# Specialising on the step's parameters, N or B would compile again as they change.
_VARYING = list(range(cuda_walk.STEP_PARAMETERS + 2))
_drivers: dict[torch.device, int | None] = {}


@triton.jit(do_not_specialize=_VARYING)
def step_kernel(
    position: tl.int64,
    token: tl.int64,
    rows: tl.int64,
    next_token: tl.int64,
    next_rows: tl.int64,
    reverse_token: tl.int64,
    reverse_rows: tl.int64,
    reverse_next_token: tl.int64,
    reverse_next_rows: tl.int64,
    tokens: tl.int64,
    batch: tl.int64,
    layer: Layer,
    PHASE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    backwards = walks_backwards(S)
    step = (
        tl.where(backwards, reverse_token, token),
        tl.where(backwards, reverse_rows, rows),
        tl.where(backwards, reverse_next_token, next_token),
        tl.where(backwards, reverse_next_rows, next_rows),
    )
    PHASE(layer, locate(tl.program_id(0), position, step, (tokens, batch), S), weight_panels(layer, S), S)


@triton.jit
def _record(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    """A phase whose result depends on every parameter of the launch, and on its grid."""
    seen = t.next_token + 100 * t.next_active.to(tl.int64) + 1000 * t.slot + 100_000 * t.state
    tl.store(layer.outputs + t.token * S.width + t.columns, seen, t.active)


@functools.cache
def _decline(reason: str) -> Any:
    """Warns once, and gives None."""
    warnings.warn(f"fastlm launches each recurrent step from Python, which is slow: {reason}", stacklevel=2)


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _run(walk: Walk, layer: Layer, launches: Sequence[tuple[Phase, Shape, dict]], driver: int | None) -> None:
    """With `driver`, the address of its launch function, Triton makes only each phase's first launch."""
    arguments = (layer.gates.shape[1], layer.h.shape[1], layer)

    def through_triton(index: int, grid: list[int], step: list[int]) -> cuda_walk.DirectLaunch | None:
        phase, shape, options = launches[index]
        kernel = step_kernel[tuple(grid)](*step, *arguments, phase.function, shape, **options)
        if driver is None:
            return None
        direct = cuda_walk.direct_launch(kernel, arguments, driver, _stream(layer.h.device))
        return direct or _decline("this Triton passes a kernel's parameters in an unknown way")

    first = launches[0][1]
    tiles = [ceil_div(phase.columns, shape.tile_columns) for phase, shape, _ in launches]
    cuda_walk.walk(
        walk.batch_sizes,
        walk.steps,
        layer.h.shape[1],
        walk.reverse,
        first.backward,
        first.tile_rows,
        tiles,
        through_triton,
    )


def _probe(device: torch.device, driver: int | None) -> torch.Tensor:
    """What a tiny walk records. It spans several programs on each axis of the grid."""
    sizes = torch.tensor([3, 2], device="cpu")
    shape = Shape("tanh", None, None, 1, 0, True, 4, 4, 2, 0b10, False, False, "ieee", False, 2, 2, 16)
    seen = torch.zeros(2, 5, shape.width, dtype=torch.int64, device=device)
    layer = Layer._make([None] * len(Layer._fields))._replace(
        hh=seen.clone(), gates=seen.clone(), h=seen.new_empty(2, 3), outputs=seen
    )
    walk = Walk(Cell(shape.kind), [], [False, True], len(sizes), sizes, None, None)
    _run(walk, layer, [(Phase(_record, shape.width, 0), shape, {})], driver)
    return seen


def _agrees(device: torch.device, driver: int) -> bool:
    expected = _probe(device, None)
    try:
        found = _probe(device, driver)
    except RuntimeError:  # the driver refused the launch
        return False
    return torch.equal(found, expected)


def _trusted_driver(device: torch.device) -> int | None:
    """The driver's launch function, once launches through it have been seen to equal Triton's own."""
    # Comparing waits for the GPU, which a graph capture forbids; Triton's own launches capture as well.
    if device not in _drivers and not torch.cuda.is_current_stream_capturing():
        driver = None if torch.version.hip else cuda_walk.driver_launch()
        if driver is None:
            _drivers[device] = _decline("NVIDIA's driver library is not in use")
        else:
            agrees = _agrees(device, driver)
            _drivers[device] = driver if agrees else _decline("a direct launch differed from Triton's own")
    return _drivers.get(device)


def run(walk: Walk, layer: Layer, shape: Shape, phases: list[Phase]) -> None:
    """The layer's device must be the current one."""
    chip = chip_of(layer.h)
    launches = [(phase, *stepped_settings(shape, phase, layer.hh.element_size(), chip)) for phase in phases]
    compiled = layer.h.is_cuda and isinstance(step_kernel, triton.JITFunction)
    _run(walk, layer, launches, _trusted_driver(layer.h.device) if compiled else None)
