"""From padded (batch, length, ...) tensors to a list of real tokens, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor


def values_are_hidden(x: Tensor) -> bool:
    """Whether a graph is being recorded, so that no shape or branch may depend on the values in `x`."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def move(x: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device, in the direction in which that is safe."""
    return x.to(device, non_blocking=x.is_cpu)


class Packing:
    """Where the real tokens of a padded batch lie.

    A mask is read on the host, so one that is already there costs no synchronisation. While a graph is
    recorded, shapes must not depend on the mask: the padding then follows the real tokens as a tail, in
    sequences of its own.
    """

    def __init__(self, batch: int, length: int, mask: Tensor | None, device: torch.device) -> None:
        if mask is not None and mask.shape != (batch, length):
            raise ValueError(f"the mask has shape {tuple(mask.shape)}; the input needs {(batch, length)}")
        self.batch, self.length, self.device = batch, length, device
        self.has_tail = mask is not None and values_are_hidden(mask)
        self.mask = None if mask is None else mask != 0 if self.has_tail else _read_mask(mask)
        if self.mask is None:
            self.offsets = torch.arange(batch + 1, device=device) * length
            return
        lengths = self.mask.sum(1)
        if self.has_tail:
            self.index = self.mask.flatten().logical_not().to(torch.uint8).argsort(stable=True)
            lengths = torch.cat([lengths, length - lengths])
        else:
            self.index = self.mask.flatten().nonzero().squeeze(1)
        self.device_index = move(self.index, device)
        self.offsets = move(F.pad(lengths.cumsum(0), (1, 0)), device)

    def positions(self) -> Tensor:
        """(batch, length): how many real tokens precede each token in its row."""
        if self.mask is None:
            return torch.arange(self.length, device=self.home).expand(self.batch, -1)
        return self.mask.cumsum(1) - self.mask.long()

    @property
    def home(self) -> torch.device:
        """Where index arithmetic runs: the host, unless a graph is being recorded."""
        if self.mask is not None:
            return self.mask.device
        return self.device if values_are_hidden(self.offsets) else torch.device("cpu")

    def ends(self) -> tuple[Tensor, Tensor]:
        """The packed indices of each row's first and last real token."""
        if self.length == 0 or not (self.mask is None or self.has_tail or self.mask.any(1).all()):
            raise ValueError("a row of the batch has no real token")
        return self.offsets[: self.batch], self.offsets[1 : self.batch + 1] - 1

    def pack(self, x: Tensor, fill: int = 0) -> Tensor:
        """(batch, length, ...) to (tokens, ...), on the device of `x`. A tail holds `fill`."""
        x = x.flatten(0, 1)
        if self.mask is None:
            return x
        index = self.index if x.device == self.index.device else move(self.device_index, x.device)
        return self._fill_tail(x, fill).index_select(0, index)

    def unpack(self, x: Tensor) -> Tensor:
        """(tokens, ...) to (batch, length, ...), with zeros on the padding."""
        if self.mask is not None:
            padded = x.new_zeros(self.batch * self.length, *x.shape[1:])
            x = self._fill_tail(padded.index_copy_(0, self.device_index, x), 0)
        return x.unflatten(0, (self.batch, self.length))

    def _fill_tail(self, x: Tensor, fill: int) -> Tensor:
        if self.mask is None or not self.has_tail:
            return x
        return torch.where(move(self.mask, x.device).reshape(-1, *[1] * (x.dim() - 1)), x, fill)


def _read_mask(mask: Tensor) -> Tensor | None:
    """The mask as booleans on the host, or None if it hides nothing."""
    mask = mask.cpu()
    real = mask == 1
    if real.all():
        return None
    if not (real | (mask == 0)).all():
        raise ValueError("a mask must hold 1 (or True) on real tokens and 0 on padding, and nothing else")
    return real
