"""Tile sizes for the attention kernels, by architecture, dtype and head size."""

from typing import NamedTuple

import torch

from fastlm.kernels.launch import Chip, dot_precision, table_row


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Settings(NamedTuple):
    forward: Tile
    query_gradients: Tile
    key_gradients: Tile
    short: Tile | None = None  # the single backward kernel, for sequences that fit its keys
    keys_apart: bool = (
        False  # the gradients of k and of v take a launch each: both would not fit in registers
    )


# Rows are keyed by the widest head that they serve. `python -m benchmarks.gpu_report tuning` rewrites them.
HALF = {
    80: {
        64: Settings(Tile(128, 64, 8, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3), Tile(32, 64, 8, 2)),
        128: Settings(Tile(128, 32, 8, 3), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2)),
        256: Settings(Tile(32, 16, 4, 2), Tile(32, 16, 4, 2), Tile(16, 32, 4, 2), keys_apart=True),
    },
    86: {
        64: Settings(Tile(128, 64, 8, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 3), Tile(32, 64, 8, 2)),
        128: Settings(Tile(128, 32, 8, 3), Tile(64, 32, 4, 2), Tile(32, 64, 8, 2)),
        256: Settings(Tile(32, 16, 4, 2), Tile(32, 16, 4, 2), Tile(16, 32, 4, 2), keys_apart=True),
    },
    90: {
        64: Settings(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(32, 128, 8, 2)),
        128: Settings(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
        256: Settings(Tile(128, 16, 8, 2), Tile(128, 16, 8, 2), Tile(32, 128, 8, 2), keys_apart=True),
    },
    100: {
        64: Settings(Tile(128, 64, 8, 2), Tile(128, 64, 8, 2), Tile(32, 128, 8, 2), Tile(64, 128, 8, 1)),
        128: Settings(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(32, 128, 8, 2)),
        256: Settings(Tile(128, 16, 8, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2), keys_apart=True),
    },
}
# Without TF32, float32 products run on the ordinary cores with both operands in registers.
_FLOAT32 = {
    64: Settings(Tile(16, 16, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
    128: Settings(Tile(16, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    256: Settings(Tile(16, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 1)),
}
_TF32 = {
    64: Settings(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    128: Settings(Tile(32, 16, 8, 2), Tile(16, 16, 8, 2), Tile(16, 16, 8, 2)),
    256: Settings(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}


def settings_for(chip: Chip, dtype: torch.dtype, width: int) -> Settings:
    if dtype != torch.float32:
        return table_row(HALF, chip)[max(width, 64)]
    return (_TF32 if dot_precision(dtype) == "tf32" else _FLOAT32)[max(width, 64)]
