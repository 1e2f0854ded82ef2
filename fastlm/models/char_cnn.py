"""ELMo's token encoder: a word's vector from its bytes."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlm.models.elmo_config import ELMoConfig
from fastlm.nn import Linear
from fastlm.ops.linear import linear

# The published numbering: 0 is padding and byte b is b + 1.
BEGIN_WORD, END_WORD, FILLER = 259, 260, 261
CHARACTER_COUNT = 262
BEGIN_SENTENCE, END_SENTENCE = "<S>", "</S>"
_MARKERS = {BEGIN_SENTENCE: [257], END_SENTENCE: [258]}


def spell(words: Iterable[str], slots: int) -> Tensor:
    """Character ids, (words, slots). A word keeps the UTF-8 bytes that fit between its two markers."""
    bodies = [_MARKERS.get(w) or [byte + 1 for byte in w.encode(errors="ignore")[: slots - 2]] for w in words]
    ids = np.full((len(bodies), slots), FILLER, dtype=np.int64)
    for row, body in zip(ids, bodies, strict=True):
        row[: len(body) + 2] = [BEGIN_WORD, *body, END_WORD]
    return torch.from_numpy(ids)


def _distinct_by_length(spellings: Tensor) -> tuple[list[Tensor], Tensor]:
    """The distinct words in groups of one length, filler cut off, and each word's row among them all."""
    if torch.compiler.is_compiling() or not len(spellings):  # a graph's shapes cannot depend on the words
        return [spellings], torch.arange(len(spellings))
    ids = spellings.cpu().numpy()
    if ids.min() < 0 or ids.max() >= CHARACTER_COUNT:
        raise ValueError(
            f"character ids must be from 0 to {CHARACTER_COUNT - 1}; use ELMo.encode to make them"
        )
    lengths = ids.shape[1] - (ids[:, ::-1] != FILLER).argmax(1)
    # Rows compared as big-endian bytes, length first: one sort finds the distinct words and groups them.
    keys = np.ascontiguousarray(np.column_stack([lengths, ids]), dtype=">u2")
    _, first, rows = np.unique(keys.view(f"V{keys[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
    groups = [ids[first[lengths[first] == length], :length] for length in np.unique(lengths)]
    return [torch.from_numpy(group) for group in groups], torch.from_numpy(rows)


def _normal(weight: Tensor) -> Tensor:
    # On the meta device, where loading builds a model, normal_ would import PyTorch's whole compiler.
    return weight if weight.is_meta else nn.init.normal_(weight, std=weight.shape[1] ** -0.5)


class Highway(nn.Module):
    """Lets a learned gate choose, per feature, between its input and a transform of it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(_normal(torch.empty(2 * size, size)))  # [transform, gate]
        self.bias = nn.Parameter(torch.tensor([0.0] * size + [-2.0] * size))

    def forward(self, x: Tensor) -> Tensor:
        transform, gate = linear(x, self.weight, self.bias).chunk(2, dim=-1)
        return torch.lerp(x.to(gate.dtype), transform.relu(), gate.sigmoid())


class CharacterCNN(nn.Module):
    """Convolutions over a word's characters, the maximum over positions, highways and a projection."""

    def __init__(self, config: ELMoConfig) -> None:
        super().__init__()
        features = sum(count for _, count in config.filters)
        self.config = config
        self.activation = getattr(torch, config.activation)
        self.embedding = nn.Parameter(torch.empty(CHARACTER_COUNT, config.character_size).uniform_(-1, 1))
        self.filters = nn.ParameterList(
            torch.empty(count, width, config.character_size).uniform_(-0.05, 0.05)
            for width, count in config.filters
        )
        self.bias = nn.Parameter(torch.zeros(features))
        self.highways = nn.Sequential(*(Highway(features) for _ in range(config.highways)))
        self.projection = Linear(features, config.projection_size)
        _normal(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, spellings: Tensor) -> Tensor:
        """(words, slots) character ids to (words, projection) vectors, computed once per distinct word."""
        groups, rows = _distinct_by_length(spellings)
        # Narrow filters get zero taps up to the widest, so that all of them are one product.
        widest = max(width for width, _ in self.config.filters)
        bank = torch.cat([F.pad(taps, (0, 0, 0, widest - taps.shape[1])) for taps in self.filters])
        pooled = torch.cat([self._strongest_responses(group, bank) for group in groups])
        features = self.highways(self.activation(pooled + self.bias))
        vectors = self.projection(features)
        return F.embedding(rows.to(vectors.device, non_blocking=True), vectors)

    def _strongest_responses(self, words: Tensor, bank: Tensor) -> Tensor:
        """Each filter's maximum over all of a word's slots: (words, length) ids to (words, filters).

        Filler is not masked, but every window past a word's end holds the same filler and nothing else, so
        the first of them stands for the rest.
        """
        windows, widest = words.shape[1] + 1, bank.shape[1]
        ids = F.pad(words, (0, widest), value=FILLER).to(bank.device, non_blocking=True)
        patches = F.embedding(ids, self.embedding).unfold(1, widest, 1).transpose(2, 3).flatten(2)
        responses = linear(patches, bank.flatten(1))  # (words, windows, filters)
        if ids.shape[1] > self.config.max_characters:
            responses = responses.masked_fill(self._overhangs(windows).to(bank.device), -torch.inf)
        # Channels-last pooling is vectorised, and its backward writes one window a filter; amax is neither.
        return F.max_pool2d(responses[:, None].permute(0, 3, 1, 2), (1, windows)).flatten(1)

    def _overhangs(self, windows: int) -> Tensor:
        """(windows, filters): True where a filter would reach past the last slot."""
        widths, counts = torch.tensor(self.config.filters).T
        return torch.arange(windows)[:, None] + widths.repeat_interleave(counts) > self.config.max_characters
