"""Recurrent layers as a Python loop. The letters are those of fastlm.spec."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.reference.layer_norm import layer_norm
from fastlm.spec import NORM_EPS, Cell, Weights

Normalise = Callable[[Tensor], Tensor]


def _clip(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def _layer_norm(product: Tensor) -> Tensor:
    return layer_norm(product, None, None, NORM_EPS)


def _cell(cell: Cell, from_input: Tensor, from_state: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    if cell.kind == "lstm":
        i, f, g, o = (from_input + from_state).chunk(4, dim=-1)
        c = _clip(f.sigmoid() * c + i.sigmoid() * g.tanh(), cell.cell_clip)
        return o.sigmoid() * c.tanh(), c
    if cell.kind == "gru":
        (input_r, input_z, input_n), (state_r, state_z, state_n) = (
            from_input.chunk(3, -1),
            from_state.chunk(3, -1),
        )
        r, z = (input_r + state_r).sigmoid(), (input_z + state_z).sigmoid()
        return (1 - z) * (input_n + r * state_n).tanh() + z * h, c
    return getattr(torch, cell.kind)(from_input + from_state), c


def _direction(
    cell: Cell,
    weights: Weights,
    steps: list[Tensor],
    resets: list[Tensor] | None,
    reverse: bool,
    h: Tensor,
    c: Tensor,
    state_mask: Tensor | None,
    normalise: Normalise,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = []
    for t in reversed(range(len(steps))) if reverse else range(len(steps)):
        rows = len(steps[t])
        h_t, c_t = h[:rows], c[:rows]
        # A reset marks a boundary before its step, which a reverse pass crosses after that step.
        boundary = t + 1 if reverse else t
        if resets is not None and boundary < len(steps):
            crossed = F.pad(resets[boundary], (0, rows - len(resets[boundary])))[:, None]
            h_t, c_t = h_t.masked_fill(crossed, 0), c_t.masked_fill(crossed, 0)
        masked = h_t if state_mask is None else (h_t * state_mask[:rows]).to(h_t.dtype)
        from_state = F.linear(masked, weights.hh)
        if weights.gain is not None:
            from_state = normalise(from_state) * weights.gain
        if weights.bias_hh is not None:
            from_state = from_state + weights.bias_hh
        h_t, c_t = _cell(cell, steps[t], from_state, h_t, c_t)
        if weights.hr is not None:
            h_t = _clip(F.linear(h_t, weights.hr), cell.proj_clip)
        outputs.append(h_t)
        h, c = torch.cat([h_t, h[rows:]]), torch.cat([c_t, c[rows:]])
    return torch.cat(outputs[::-1] if reverse else outputs), h, c


def recurrent(
    inputs: Tensor,
    h: Tensor,
    c: Tensor | None,
    weights: list[Weights],
    cell: Cell,
    reverse: list[bool],
    batch_sizes: list[int],
    reset: Tensor | None,
    state_mask: Tensor | None,
    normalisers: list[Normalise] | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """inputs (N, D, I), h (D, B, P), c (D, B, H) -> outputs (N, D, P) and the final h and c."""
    tokens = sum(batch_sizes)
    resets = None if reset is None else list(reset[:tokens].split(batch_sizes))
    results = []
    for d, w in enumerate(weights):
        x = inputs[:tokens, d]
        steps = list((x if w.ih is None else F.linear(x, w.ih, w.bias_ih)).split(batch_sizes))
        mask = None if state_mask is None else state_mask[d]
        normalise = _layer_norm if normalisers is None else normalisers[d]
        results.append(
            _direction(cell, w, steps, resets, reverse[d], h[d], (h if c is None else c)[d], mask, normalise)
        )
    outputs, final_h, final_c = zip(*results, strict=True)
    padded = F.pad(torch.stack(outputs, dim=1), (0, 0, 0, 0, 0, len(inputs) - tokens))
    return padded, torch.stack(final_h), None if c is None else torch.stack(final_c)
