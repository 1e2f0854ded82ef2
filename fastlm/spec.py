"""The plain data that ops hand to every backend.

Letters: N packed tokens, D directions, B batch, I input width, H hidden units, G gates a unit, and
P output width (the projection's, or H without one). "Wide" is float32, or float64 for float64 input.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPS = 1e-5
DROPOUT_LEVELS = 1 << 16


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums and states of `dtype` tensors are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_terms(p: float) -> tuple[int, float]:
    """The smallest 16-bit draw that keeps an element, and the factor on those kept."""
    return round(p * DROPOUT_LEVELS), 1 / (1 - p) if p < 1 else 0.0


class CellKind(NamedTuple):
    gates: int  # G
    kept: int  # blocks of H values that a step keeps for backward, besides its gates
    additive: bool  # input and recurrent parts enter as a sum, so they share one gradient


CELL_KINDS = {
    "lstm": CellKind(gates=4, kept=1, additive=True),  # keeps the entering cell state
    "gru": CellKind(gates=3, kept=2, additive=False),  # keeps the entering state, and n's recurrent part
    "tanh": CellKind(gates=1, kept=0, additive=True),
    "relu": CellKind(gates=1, kept=0, additive=True),
    "sigmoid": CellKind(gates=1, kept=0, additive=True),
}


class Cell(NamedTuple):
    kind: str  # a key of CELL_KINDS
    cell_clip: float | None = None
    proj_clip: float | None = None


class Weights(NamedTuple):
    """One direction of one layer. A step's recurrent part is norm(h @ hh.T) * gain + bias_hh."""

    ih: Tensor | None  # (G * H, I); None when the input is projected already
    hh: Tensor  # (G * H, P)
    bias_ih: Tensor | None = None  # (G * H,)
    bias_hh: Tensor | None = None  # (G * H,)
    hr: Tensor | None = None  # (P, H)
    gain: Tensor | None = None  # (G * H,); None for no norm


class Walk(NamedTuple):
    """How one layer goes through time. Tokens are time-major, longest row first, as in a PackedSequence."""

    cell: Cell
    weights: list[Weights]  # one a direction, contiguous, in the input's dtype
    reverse: list[bool]  # one a direction
    steps: int
    batch_sizes: Tensor | None  # (steps,) int64 on the host, never rising, may end in zeros; None: all B
    restart: Tensor | None  # (D, N) bool: the state is zeroed before the direction reads this token
    state_mask: Tensor | None  # (D, B, P) wide: multiplies h on its way into the recurrent product only


class Tape(NamedTuple):
    """What a forward walk writes for BPTT. Each is contiguous, and None where the layer has no use for it."""

    previous: Tensor | None = None  # (D, N, P): the masked h that the recurrent product read
    kept: Tensor | None = None  # (D, N, kept * H) wide
    hidden: Tensor | None = None  # (D, N, H): what the projection read
    unclipped: Tensor | None = None  # (D, N, P) wide: the projection before proj_clip
    normed: Tensor | None = None  # (D, N, G * H) wide: the normalised product, before gain and bias
    rstd: Tensor | None = None  # (D, N) wide


class StepGradients(NamedTuple):
    """What BPTT writes for each token. Gradients that are equal by construction are the same tensor."""

    gates: Tensor  # (D, N, G * H): of the input part
    recurrent: Tensor  # of the recurrent part; `gates` for additive cells
    product: Tensor  # of h @ hh.T; `recurrent` without a norm
    projected: Tensor | None  # (D, N, P): of the projection before proj_clip


class AdamWSettings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
