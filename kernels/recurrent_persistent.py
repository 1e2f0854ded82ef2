"""A walk through time in one cooperative launch, with each program's weights on chip throughout.

The programs that share a direction and a tile of rows form a team, which meets before each phase.
"""

import os

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import ceil_div, chip_of, launch
from fastlm.kernels.recurrent_settings import Phase, persistent_settings
from fastlm.kernels.recurrent_tiles import Layer, Shape, locate, walks_backwards, weight_panels
from fastlm.spec import Walk

PATIENCE = 1 << 24  # reads of a counter before a wait gives up: seconds, where a phase takes microseconds
_COUNTER_STRIDE = tl.constexpr(16)  # a cache line for each team


@triton.jit
def _meet(counter: tl.tensor, arrivals: tl.tensor, PATIENCE: tl.constexpr) -> tl.tensor:
    """Waits until the whole team has come here, and sees what it wrote. Returns the counter's new target."""
    arrivals += tl.num_programs(1)
    tl.debug_barrier()  # one thread signals for all
    seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    reads = 0
    while (seen < arrivals) & (reads < PATIENCE):
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        reads += 1
    if seen < arrivals:
        tl.inline_asm_elementwise("mov.u32 $0, 0; trap;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    return arrivals


@triton.jit
def _step_at(starts: tl.tensor, steps: tl.tensor, position: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Schedule::at."""
    inside = (position >= 0) & (position < steps)
    at = starts + tl.where(walks_backwards(S), steps - 1 - position, position)
    token = tl.load(at, inside, other=0)
    return token, tl.load(at + 1, inside, other=0) - token


@triton.jit(do_not_specialize=["steps", "tokens", "batch"])
def persistent_kernel(
    counters: tl.tensor,
    starts: tl.tensor,
    steps: tl.int64,
    tokens: tl.int64,
    batch: tl.int64,
    layer: Layer,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    PATIENCE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    panels = weight_panels(layer, S)
    counter = counters + (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * _COUNTER_STRIDE
    arrivals = tl.full((), 0, tl.int64)
    row_tile = tl.program_id(0).to(tl.int64)
    while row_tile * S.tile_rows < batch:
        # Hoisted out of this loop, the descriptors of all the weights' slices would overflow the registers.
        for visit in tl.range(steps + 1, disable_licm=True):
            position = steps - 1 - visit if S.backward else visit - tl.full((), 1, tl.int64)
            step = _step_at(starts, steps, position, S) + _step_at(starts, steps, position + 1, S)
            arrivals = _meet(counter, arrivals, PATIENCE)
            tile = locate(row_tile, position, step, (tokens, batch), S)
            FIRST(layer, tile, panels, S)
            if SECOND is not None:
                arrivals = _meet(counter, arrivals, PATIENCE)
                SECOND(layer, tile, panels, S)
            if THIRD is not None:
                arrivals = _meet(counter, arrivals, PATIENCE)
                THIRD(layer, tile, panels, S)
        row_tile += tl.num_programs(0)


def _starts(walk: Walk, batch: int, device: torch.device) -> Tensor:
    """Each step's first token, and then the count of all."""
    if walk.batch_sizes is None:
        return torch.arange(0, (walk.steps + 1) * batch, batch, device=device)
    starts = F.pad(walk.batch_sizes.cumsum(0), (1, 0))
    return starts.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else starts


def try_run(walk: Walk, layer: Layer, shape: Shape, phases: list[Phase]) -> bool:
    """Walks the layer if FASTLM_PERSISTENT=1 asks for this kernel and the layer fits the chip."""
    if os.environ.get("FASTLM_PERSISTENT") != "1" or torch.version.hip:
        return False
    # A replayed graph would copy the schedule again, from host memory that has been freed since.
    if walk.batch_sizes is not None and layer.h.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    chip, batch = chip_of(layer.h), layer.h.shape[1]
    settings = persistent_settings(shape, phases, layer.hh.element_size(), chip)
    team = ceil_div(max(phase.columns for phase in phases), shape.tile_columns)
    teams = min(ceil_div(batch, shape.tile_rows), chip.processors // (team * shape.directions))
    if settings is None or not teams:
        return False
    shape, options = settings
    functions = [*(phase.function for phase in phases), None, None][:3]
    launch(
        persistent_kernel,
        (teams, team, shape.directions),
        layer.h.new_zeros(teams * shape.directions, _COUNTER_STRIDE.value, dtype=torch.int64),
        _starts(walk, batch, layer.h.device),
        walk.steps,
        layer.gates.shape[1],
        batch,
        layer,
        *functions,
        PATIENCE,
        shape,
        launch_cooperative_grid=True,
        **options,
    )
    return True
