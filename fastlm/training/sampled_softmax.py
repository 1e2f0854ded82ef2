"""A softmax over a step's own targets and a sample of the other words."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.nn.packing import move
from fastlm.ops.cross_entropy import linear_cross_entropy
from fastlm.training.batches import Ids


class Candidates(NamedTuple):
    words: Tensor  # in order
    log_chances: Tensor  # of each word's being among them


def draw_candidates(targets: Ids, vocab_size: int, samples: int, random: np.random.Generator) -> Candidates:
    """Samples follow Zipf's law, since a vocabulary lists the commonest words first."""
    log_size = np.log1p(vocab_size)
    drawn = np.expm1(random.random(samples) * log_size).astype(np.int64).clip(max=vocab_size - 1)
    words = np.union1d(targets, drawn)
    each_draw = np.log1p(1 / (words + 1)) / log_size
    chances = np.where(np.isin(words, targets), 1, -np.expm1(samples * np.log1p(-each_draw)))
    return Candidates(torch.from_numpy(words), torch.from_numpy(np.log(chances)).float())


def sampled_cross_entropy(
    candidates: Candidates, hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor
) -> Tensor:
    """Dividing each term by its chance makes the denominator an unbiased estimate of the full one."""
    words, log_chances = (move(x, weight.device) for x in candidates)
    bias = F.embedding(words, bias[:, None])[:, 0] - log_chances
    places = torch.searchsorted(candidates.words, labels.contiguous())
    return linear_cross_entropy(hidden, F.embedding(words, weight), places, bias=bias)
