"""Launchers of the attention kernels. `log_sums` holds the base-2 logarithm of each softmax's divisor."""

from typing import Any

import torch
from torch import Tensor

from fastlm.kernels.attention_backward import key_gradients, query_gradients
from fastlm.kernels.attention_forward import attend, merge_splits
from fastlm.kernels.attention_settings import Tile, settings_for
from fastlm.kernels.dropout import dropout_argument
from fastlm.kernels.launch import ceil_div, chip_of, dot_precision, launch, power_of_two

# The fewest rows, and their warps, that Hopper's and Blackwell's matrix instructions take.
_FEW_QUERIES, _FEW_WARPS = 64, 4
_DECODING_QUERIES = 16
_MOST_SPLITS = 32
_KEYS_A_SPLIT = 256


def _views(*tensors: Tensor | None) -> list[tuple[Any, ...] | None]:
    return [None if x is None else (x, *x.stride()[:3], x.shape[3]) for x in tensors]


class _Problem:
    """What all the launches for one call share."""

    def __init__(
        self,
        q: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        offsets: Tensor | None,
        longest: int,
        causal: bool,
        scale: float,
        p: float,
        seed: Tensor | None,
    ) -> None:
        batch, heads, queries, dim = q.shape
        keys = v.shape[2]
        self.chip = chip_of(q)
        self.width = max(power_of_two(max(dim, v.shape[3])), 16)
        self.settings = settings_for(self.chip, q.dtype, self.width)
        self.pairs = heads * (batch if offsets is None else len(offsets) - 1)  # of a sequence and a head
        self.queries, self.keys = (queries, keys) if offsets is None else (longest, longest)
        self._arguments = (key_mask, offsets, dropout_argument(p, seed), float(scale), heads, queries, keys)
        self._constants = {"CAUSAL": causal, "PRECISION": dot_precision(q.dtype), "WIDTH": self.width}

    def run(self, kernel: Any, tile: Tile, tiles: int, *arguments: Any, splits: int = 1) -> None:
        """Launches `tiles` programs for each head of each sequence."""
        launch(
            kernel,
            (self.pairs * tiles, splits),
            *arguments,
            *self._arguments,
            tiles,
            **self._constants,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def splits(self) -> int:
        """Into how many parts decoding cuts the keys, so that every processor has two programs."""
        if not (0 < self.queries <= _DECODING_QUERIES and self.pairs):
            return 1
        wanted = ceil_div(2 * self.chip.processors, self.pairs)
        return max(min(wanted, self.keys // _KEYS_A_SPLIT, _MOST_SPLITS), 1)


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, *options: Any) -> None:
    """`options` are key_mask, offsets, longest, causal, scale, p and seed."""
    problem = _Problem(q, v, *options)
    tile = problem.settings.forward
    if problem.queries <= _FEW_QUERIES < tile.queries:
        tile = tile._replace(queries=_FEW_QUERIES, warps=_FEW_WARPS)
    tiles, splits = ceil_div(problem.queries, tile.queries), problem.splits()
    split_tiles = ceil_div(problem.keys, splits * tile.keys)
    if splits == 1:
        problem.run(attend, tile, tiles, log_sums, *_views(q, k, v, out), split_tiles)
        return
    batch, heads, queries, dim = out.shape
    split_outs = log_sums.new_empty(splits * batch, heads, queries, dim)
    split_log_sums = log_sums.new_empty(splits * batch, heads, queries)
    problem.run(attend, tile, tiles, split_log_sums, *_views(q, k, v, split_outs), split_tiles, splits=splits)
    arguments = (*_views(out), split_log_sums, split_outs, splits, heads, queries)
    launch(merge_splits, (log_sums.numel(),), log_sums, *arguments, WIDTH=problem.width, SPLITS=_MOST_SPLITS)


def backward(
    grad: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    *options: Any,
) -> None:
    """`options` are as in `forward`."""
    problem = _Problem(q, v, *options)
    _, query_tile, key_tile, short_tile, keys_apart = problem.settings
    inputs = (log_sums, *_views(q, k, v, out, grad))
    if short_tile and max(problem.queries, problem.keys) <= short_tile.keys:
        problem.run(key_gradients, short_tile, 1, *inputs, None, None, *_views(grad_q, grad_k, grad_v))
        return
    notes = (torch.empty_like(log_sums), torch.empty_like(log_sums, dtype=torch.int32))  # deltas and salts
    tiles = ceil_div(problem.queries, query_tile.queries)
    problem.run(query_gradients, query_tile, tiles, *inputs, *notes, *_views(grad_q))
    tiles = ceil_div(problem.keys, key_tile.keys)
    for results in [(grad_k, None), (None, grad_v)] if keys_apart else [(grad_k, grad_v)]:
        problem.run(key_gradients, key_tile, tiles, *inputs, *notes, None, *_views(*results))
