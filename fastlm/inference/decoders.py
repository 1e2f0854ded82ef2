"""One decoding step for a batch of prompts: run as it stands, or replayed from a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastlm.inference.batches import padded
from fastlm.inference.sampling import Sampling
from fastlm.models.gpt import GPT
from fastlm.nn.cache import StaticCache
from fastlm.nn.packing import move


class Decoder:
    """`draws` is (prompts, steps). The first step reads the prompts."""

    def __init__(self, model: GPT, prompts: list[list[int]], draws: Tensor, sampling: Sampling) -> None:
        self.model, self.draws, self.sampling = model, move(draws, model.device), sampling
        self.ids, self.mask = padded(prompts)
        self.cache = model.new_cache(self.ids.shape[1] + draws.shape[1] - 1)

    def step(self, number: int) -> Tensor:
        """The next token of each row that is kept, (rows, 1), on the device."""
        self.ids, self.mask = self._choose(self.draws.narrow(1, number, 1)), None
        return self.ids

    def keep(self, rows: Tensor) -> None:
        self.ids, self.draws = self.ids[rows], self.draws[rows]
        for entry in self.cache:
            entry.keep(rows)

    def _choose(self, draws: Tensor) -> Tensor:
        return self.sampling.choose(
            self.model(self.ids, self.mask, cache=self.cache)["next_token_logits"], draws
        )


class GraphDecoder(Decoder):
    """Its shapes are fixed, so finished rows go on running, unseen."""

    def __init__(self, model: GPT, prompts: list[list[int]], draws: Tensor, sampling: Sampling) -> None:
        super().__init__(model, prompts, draws, sampling)
        self.rows = torch.arange(len(prompts), device=model.device)
        self.number = torch.ones(1, dtype=torch.int64, device=model.device)
        self.advance: Callable[[], None] | None = None

    def step(self, number: int) -> Tensor:
        if number == 0:
            super().step(0)
            self.cache = [StaticCache(entry) for entry in self.cache]
        elif self.advance is None:
            self._advance()  # kernels are compiled on first use, which a capture does not allow
            self.advance = capture(self._advance, self.model.device)
        else:
            self.advance()
        return self.ids[self.rows]

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]

    def _advance(self) -> None:
        self.ids.copy_(self._choose(self.draws.index_select(1, self.number)))
        self.number += 1


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Records `work` without running it, and returns what replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        work()
    return graph.replay
