"""Launch settings of the recurrent kernels, by architecture. None depends on the batch or the length."""

from typing import Any, NamedTuple

from fastlm.kernels.launch import CHIPS, Chip, ceil_div, power_of_two, table_row
from fastlm.kernels.recurrent_tiles import Shape

TILE_ROWS = 64  # the fewest that wgmma and tcgen05 multiply
TILE_COLUMNS = 16  # narrow, so that a small batch still spreads over the chip
_LEAST_DEPTH = 16
_SCRATCH_BYTES = 32 * 1024  # of shared memory, in which Triton rearranges tiles


class Phase(NamedTuple):
    function: Any
    columns: int
    depth: int  # of its product; 0 without one
    gates: int = 1  # that its product yields for each column


class Setting(NamedTuple):
    depth_bytes: int  # of each operand's row in one slice of a product
    warps: int
    stages: int  # slices on their way from memory at once


class Settings(NamedTuple):
    gated: Setting  # products that yield several gates a column
    thin: Setting  # the others, which are long and narrow


# `python -m benchmarks.gpu_report tuning` rewrites STEPPED and PERSISTENT.
STEPPED = {
    80: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 3)),
    86: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 3)),
    90: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 4)),
    100: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 4)),
}
PERSISTENT = {
    80: Setting(128, 8, 2),
    86: Setting(256, 8, 4),
    90: Setting(256, 8, 4),
    100: Setting(256, 8, 4),
}
# For exact float32 and older GPUs: without tensor cores a slice of both operands passes through registers.
_SHALLOW = Setting(32, 4, 3)


def _is_exact(shape: Shape, itemsize: int) -> bool:
    return itemsize == 4 and shape.precision == "ieee"


def _apply(setting: Setting, shape: Shape, depth: int, itemsize: int) -> tuple[Shape, dict[str, Any]]:
    tile_depth = max(min(setting.depth_bytes // itemsize, power_of_two(depth)), _LEAST_DEPTH)
    return shape._replace(tile_depth=tile_depth), {"num_warps": setting.warps, "num_stages": setting.stages}


def stepped_settings(shape: Shape, phase: Phase, itemsize: int, chip: Chip) -> tuple[Shape, dict[str, Any]]:
    row = table_row(STEPPED, chip)
    setting = row.gated if phase.gates > 1 else row.thin
    if _is_exact(shape, itemsize) or chip.shared_bytes < CHIPS[86].shared_bytes:
        setting = _SHALLOW
    return _apply(setting, shape, phase.depth, itemsize)


def persistent_settings(
    shape: Shape, phases: list[Phase], itemsize: int, chip: Chip
) -> tuple[Shape, dict[str, Any]] | None:
    """None unless tensor cores do the products, and a program's weights fit its shared memory."""
    if chip.capability < 80 or _is_exact(shape, itemsize):
        return None
    deepest = max(phase.depth for phase in phases)
    setting = table_row(PERSISTENT, chip)
    shape = shape._replace(resident=True, ahead=setting.stages)
    # Triton itself gets one stage: a pipelined loop through time would read operands before they are written.
    shape, options = _apply(setting._replace(stages=1), shape, deepest, itemsize)
    slice_bytes = shape.tile_depth * itemsize
    held = sum(ceil_div(x.depth, shape.tile_depth) * power_of_two(x.gates) for x in phases)
    needed = held * shape.tile_columns * slice_bytes + max(2 * shape.tile_rows * slice_bytes, _SCRATCH_BYTES)
    return (shape, options) if needed <= chip.shared_bytes else None
