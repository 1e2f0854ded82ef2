"""GPT predicts the next token."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fastlm.models.gpt import GPT
from fastlm.nn.packing import move
from fastlm.text import vocabulary
from fastlm.text.corpus import Corpus, CorpusWriter
from fastlm.training.batches import Ids, random_windows
from fastlm.training.job import Job, MicroBatch
from fastlm.training.objectives.base import Objective, Tokenizers, sample

_PIECES_AT_ONCE = 16  # the tokenizer gives each a thread


class _Body(nn.Module):
    """GPT without its loss, whose labels are indexed on the host: the part that a CUDA graph can hold."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids).last_hidden_state


class NextToken(Objective):
    model: GPT
    model_class = GPT
    tokenizers: ClassVar[Tokenizers] = {
        "bpe": lambda source, size: vocabulary.train_byte_pairs(sample(source, size), size),
        "characters": lambda source, _: vocabulary.characters(source.alphabet()),
    }
    _graph: Any = None

    def job(self, corpus: Corpus, held_out: Corpus) -> Job:
        return replace(super().job(corpus, held_out), capture=self._capture)

    def batch(self, step: int, part: int, parts: int) -> MicroBatch:
        windows = random_windows(self.corpus, self.recipe.batch_size, self.length + 1, self._random(step))
        windows = windows[part::parts]
        return MicroBatch(lambda: self._loss(windows), windows[:, 1:].size, windows[:, 1:].size)

    def evaluate(self) -> dict[str, float]:
        """Every held-out token but the first is predicted once."""
        tokens, length, rows = self.held_out.tokens.astype(np.int64), self.length, self._evaluation_rows()
        whole = (len(tokens) - 1) // length
        windows = tokens[length * np.arange(whole)[:, None] + np.arange(length + 1)]
        batches = [*np.split(windows, range(rows, whole, rows)), tokens[None, whole * length :]]
        total = sum(self._loss(ids) * count for ids in batches if (count := ids[:, 1:].size))
        return {"loss": float(total) / (len(tokens) - 1), "unigram_loss": self._unigram_loss(tokens[1:])}

    def _loss(self, windows: Ids) -> Tensor:
        # Passing `labels` would leave the last position untrained, since it has no next label.
        ids = torch.from_numpy(windows)
        inputs = ids[:, :-1].contiguous()
        if self._graph is not None and self.model.training:
            return self.model.lm_loss(self._graph(move(inputs, self.model.device)), ids[:, 1:])
        return self.model.lm_loss(self.model(inputs).last_hidden_state, ids[:, 1:])

    def _capture(self) -> None:
        shape = self.recipe.batch_size, min(self.length, len(self.corpus.tokens) - 1)
        ids = torch.zeros(shape, dtype=torch.int64, device=self.model.device)
        self._graph = torch.cuda.make_graphed_callables(_Body(self.model), (ids,), allow_unused_input=True)

    def _new_model(self) -> GPT:
        end = self.tokenizer.token_to_id(vocabulary.END_OF_TEXT)
        shape = {"max_length": self.recipe.length, **self.recipe.model}
        return GPT(vocab_size=self.vocab_size, bos_id=end, eos_id=end, **shape)

    def _write_text(self, text: Iterable[str], writer: CorpusWriter) -> None:
        pieces = iter(text)
        while some := list(islice(pieces, _PIECES_AT_ONCE)):
            writer.add([self._encode(some, writer)])
        if (end := self.tokenizer.token_to_id(vocabulary.END_OF_TEXT)) is not None:
            writer.add([[[end]]])
