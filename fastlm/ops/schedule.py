"""Packing a padded batch into the time-major tokens that recurrent ops take, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def _checked_lengths(lengths: Tensor | Sequence[int], steps: int, batch: int) -> Tensor:
    lengths = torch.as_tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)
    if lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), one for each row, not {tuple(lengths.shape)}")
    lengths = lengths.long()
    fits = ((lengths >= 0) & (lengths <= steps)).all()
    if torch.compiler.is_compiling():
        torch._assert_async(fits, "lengths must be between 0 and the input's length")
    elif not fits:
        raise ValueError(
            f"lengths must be between 0 and {steps}, the input's length, "
            f"not {int(lengths.min())} to {int(lengths.max())}"
        )
    return lengths


class Schedule(NamedTuple):
    """Which rows are active at each step. Packed tokens are time-major, with the longest row first.

    Under torch.compile shapes cannot depend on lengths, so the padding follows the real tokens, as zeros.
    """

    steps: int
    batch: int
    batch_first: bool = False
    batch_sizes: Tensor | None = None  # (steps,) on the host; None when every row is full
    order: Tensor | None = None  # (batch,): the rows, longest first
    positions: Tensor | None = None  # (tokens,): where each packed token lies in the flattened padded batch
    is_padding: Tensor | None = None  # (tokens,), under torch.compile only

    @staticmethod
    def of(
        padded: Tensor, lengths: Tensor | Sequence[int] | None = None, batch_first: bool = False
    ) -> "Schedule":
        """The schedule of a tensor whose first two axes are time and batch, or batch and time."""
        steps, batch = padded.shape[int(batch_first)], padded.shape[1 - batch_first]
        if lengths is None:
            return Schedule(steps, batch, batch_first)
        lengths, order = _checked_lengths(lengths, steps, batch).sort(descending=True, stable=True)
        time = torch.arange(steps, device="cpu")[:, None]
        real = time < lengths
        positions = (order * steps + time if batch_first else time * batch + order).flatten()
        is_padding = None
        if torch.compiler.is_compiling():
            is_padding, real_first = (~real).flatten().to(torch.uint8).sort(stable=True)
            positions, is_padding = positions[real_first], is_padding.bool().to(padded.device)
        else:
            positions = positions[real.flatten()]
        order, positions = (x.to(padded.device, non_blocking=padded.is_cuda) for x in (order, positions))
        return Schedule(steps, batch, batch_first, real.sum(1), order, positions, is_padding)

    @staticmethod
    def of_packed(packed: PackedSequence) -> "Schedule":
        sizes = packed.batch_sizes
        return Schedule(len(sizes), int(sizes[0]), False, sizes, packed.sorted_indices)

    def pack(self, padded: Tensor) -> Tensor:
        """(time, batch, ...) or (batch, time, ...) -> (tokens, ...)."""
        if self.positions is None:
            return (padded.transpose(0, 1) if self.batch_first else padded).flatten(0, 1)
        return self._blank(padded.flatten(0, 1).index_select(0, self.positions))

    def unpack(self, tokens: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros for padding."""
        if self.positions is None:
            padded = tokens.view(self.steps, self.batch, *tokens.shape[1:])
            return padded.transpose(0, 1) if self.batch_first else padded
        padded = tokens.new_zeros(self.steps * self.batch, *tokens.shape[1:])
        padded.index_copy_(0, self.positions, self._blank(tokens))
        return padded.unflatten(0, (self.batch, self.steps) if self.batch_first else (self.steps, self.batch))

    def _blank(self, tokens: Tensor) -> Tensor:
        if self.is_padding is None:
            return tokens
        return tokens.masked_fill(self.is_padding.view(-1, *[1] * (tokens.dim() - 1)), 0)

    def sort_state(self, state: Tensor) -> Tensor:
        """A state of shape (any, batch, any), with its rows in packed order."""
        return state if self.order is None else state.index_select(1, self.order)

    def unsort_state(self, state: Tensor) -> Tensor:
        return state if self.order is None else state.index_select(1, self.order.argsort())
