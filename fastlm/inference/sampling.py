"""Choosing the next token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Applied in transformers' order: temperature, top-k, top-p. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature must be 0 (greedy) or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {self.seed}")

    def draws(self, prompts: int, steps: int) -> Tensor:
        """A number in (0, 1] for each token to come, so that no row depends on how rows are batched."""
        if not self.temperature:
            return torch.ones(prompts, steps, device="cpu")
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        return 1 - torch.rand(prompts, steps, generator=generator, dtype=torch.float32, device="cpu")

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(batch, vocabulary) and (batch, 1) to token ids, (batch, 1)."""
        if not self.temperature:
            # On the CPU, numpy's argmax is vectorised and PyTorch's is not.
            if logits.is_cpu:
                return torch.from_numpy(logits.float().numpy().argmax(1, keepdims=True))
            return logits.argmax(1, keepdim=True)
        ids = None
        if self.top_k is not None:
            logits, ids = logits.topk(min(self.top_k, logits.shape[1]))
        logits = logits.float()
        temperature = max(self.temperature, torch.finfo(torch.float32).tiny)
        chances = ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        if self.top_p < 1:
            if ids is None:
                chances, ids = chances.topk(self._nucleus_bound(chances))
            chances = chances.masked_fill(chances.cumsum(1) - chances >= self.top_p, 0)
        totals = chances.cumsum(1)
        places = torch.searchsorted(totals, draws * totals[:, -1:]).clamp_(max=totals.shape[1] - 1)
        return places if ids is None else ids.gather(1, places)

    def _nucleus_bound(self, chances: Tensor) -> int:
        """Tokens below (1 - top_p) / vocabulary cannot reach the nucleus. Counting would stall a GPU."""
        size = chances.shape[1]
        return max(1, int((chances >= (1 - self.top_p) / size).sum(1).max())) if chances.is_cpu else size
