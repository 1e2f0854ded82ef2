"""The small task model that reads a frozen ELMo's mixed vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastlm.nn import LSTM, Linear
from fastlm.ops.dropout import dropout

_HIDDEN_SIZE = 128
_DROPOUT = 0.3


class ELMoHead(nn.Module):
    """A BiLSTM, then scores for each word, for a text's maximum state, or for a pair of those."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, layers: int, width: int, outputs: int, per_word: bool = False, paired: bool = False
    ) -> None:
        super().__init__()
        self.per_word, self.paired, features = per_word, paired, 2 * _HIDDEN_SIZE
        self.register_buffer("centre", torch.zeros(layers, 1, 1, width))
        self.register_buffer("spread", torch.ones(layers, 1, 1, 1))
        self.lstm = LSTM(width, _HIDDEN_SIZE, bidirectional=True, batch_first=True)
        self.compare = Linear(4 * features, features) if paired else None
        self.output = Linear(features, outputs)

    @torch.no_grad()
    def measure(self, words: Tensor) -> None:
        """Fixes `standardise` from a sample, (layers, words, width).

        Layers differ in size, and in a lightly trained ELMo what all words share drowns what sets them apart.
        """
        centre = words.mean(1, keepdim=True)
        spread = (words - centre).square().mean((1, 2)).sqrt()
        self.centre.copy_(centre[:, None])
        self.spread.copy_(spread.where(spread > 1e-6, 1).view_as(self.spread))

    def standardise(self, layers: Tensor) -> Tensor:
        return (layers - self.centre) / self.spread

    def forward(self, mixed: Tensor, mask: Tensor, lengths: Sequence[int], order: Sequence[int]) -> Tensor:
        """`order` picks the texts to score from the batch: for pairs, all first texts, then all second."""
        states, _ = self.lstm(self._drop(mixed), lengths=list(lengths))
        if not self.per_word:
            states = states.masked_fill(~mask[..., None], -1).amax(1)
        features = states.index_select(0, torch.tensor(order).to(states.device, non_blocking=True))
        if self.compare is not None:
            first, second = features.chunk(2)
            both = torch.cat([first, second, (first - second).abs(), first * second], 1)
            features = self.compare(both).relu()
        return self.output(self._drop(features))

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, _DROPOUT) if self.training else x
