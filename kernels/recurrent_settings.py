"""Launch settings of the recurrent kernels, by architecture. None depends on the batch or the length."""

from typing import Any, NamedTuple

from fastlm.kernels.launch import Chip, power_of_two, table_row
from fastlm.kernels.recurrent_tiles import Shape

TILE_ROWS = 64  # the fewest that wgmma and tcgen05 multiply
TILE_COLUMNS = 16  # narrow, so that a small batch still spreads over the chip
_LEAST_DEPTH = 16


class Phase(NamedTuple):
    function: Any
    columns: int
    depth: int  # of its product; 0 without one
    gates: int = 1  # that its product yields for each column


class Setting(NamedTuple):
    depth_bytes: int  # of each operand's row in one slice of a product
    warps: int
    stages: int


class Settings(NamedTuple):
    gated: Setting  # products that yield several gates a column
    thin: Setting  # the others, which are long and narrow


STEPPED = {
    80: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 3)),
    86: Settings(gated=Setting(128, 4, 4), thin=Setting(256, 4, 4)),
    90: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 4)),
    100: Settings(gated=Setting(256, 4, 3), thin=Setting(512, 4, 4)),
}
# Without tensor cores a slice of both operands passes through registers.
EXACT_FLOAT32 = Setting(64, 4, 3)


def _apply(setting: Setting, shape: Shape, depth: int, itemsize: int) -> tuple[Shape, dict[str, Any]]:
    tile_depth = max(min(setting.depth_bytes // itemsize, power_of_two(depth)), _LEAST_DEPTH)
    return shape._replace(tile_depth=tile_depth), {"num_warps": setting.warps, "num_stages": setting.stages}


def stepped_settings(shape: Shape, phase: Phase, itemsize: int, chip: Chip) -> tuple[Shape, dict[str, Any]]:
    row = table_row(STEPPED, chip)
    setting = row.gated if phase.gates > 1 else row.thin
    if itemsize == 4 and shape.precision == "ieee":
        setting = EXACT_FLOAT32
    return _apply(setting, shape, phase.depth, itemsize)
