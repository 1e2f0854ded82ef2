"""ELMo predicts the next and the previous word, by truncated backpropagation through time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fastlm.models.char_cnn import BEGIN_SENTENCE, END_SENTENCE, spell
from fastlm.models.elmo import ELMo
from fastlm.nn import truncated_bptt
from fastlm.text import vocabulary
from fastlm.text.corpus import Corpus, CorpusWriter
from fastlm.training.batches import Ids, stream_windows
from fastlm.training.job import MicroBatch
from fastlm.training.objectives.base import Objective, Tokenizers, sample
from fastlm.training.sampled_softmax import draw_candidates, sampled_cross_entropy

_MARKERS = (BEGIN_SENTENCE, END_SENTENCE)
_WARM_UP_SENTENCES, _WARM_UP_WORDS = 8, 800


class BothDirections(Objective):
    """It reads the spelling even of the words that it can only predict as unknown."""

    model: ELMo
    model_class = ELMo
    tokenizers: ClassVar[Tokenizers] = {
        "words": lambda source, size: vocabulary.train_words(sample(source, size), size, _MARKERS)
    }
    keeps_rare_words = True

    def batch(self, step: int, part: int, parts: int) -> MicroBatch:
        recipe, options = self.recipe, {}
        windows = stream_windows(self.corpus, recipe.batch_size, self.length, recipe.seed, step)
        characters, labels = self._window(windows[:, part::parts], self.corpus)
        if self.vocab_size > 2 * recipe.samples:
            targets = self._labels(windows)
            candidates = draw_candidates(targets, self.vocab_size, recipe.samples, self._random(step))
            options["cross_entropy"] = partial(sampled_cross_entropy, candidates)
        # A run that is resumed with its batch divided in another way starts these rows afresh.
        names = [f"{name} {part}/{parts}" for name in "hc"]

        def loss() -> Tensor:
            state: Any = tuple(self.carried[name] for name in names) if names[0] in self.carried else None
            mean, state = self.model.language_model_loss(characters, labels, state, **options)
            # A state that is not finite would spoil every later step.
            self.carried.update(zip(names, (x.detach().nan_to_num(0, 0, 0) for x in state), strict=True))
            return mean

        return MicroBatch(loss, labels.numel(), labels[0].numel())

    def evaluate(self) -> dict[str, float]:
        """Reads the held-out text about once in each direction, with the full softmax."""
        size, length = len(self.held_out.tokens), self.length
        rows = max(1, min(self._evaluation_rows(), size // (4 * length)))
        steps = range(max(1, size // (rows * length)))
        windows = [stream_windows(self.held_out, rows, length, 0, step) for step in steps]
        results = truncated_bptt(
            lambda ids, state: self.model.language_model_loss(*self._window(ids, self.held_out), state),
            windows,
        )
        loss = torch.stack([loss for loss, _ in results]).mean().item()
        return {"loss": loss, "unigram_loss": self._unigram_loss(self._labels(np.stack(windows)))}

    def save(self, model: ELMo, folder: Path) -> None:
        opening = [self._word(token, self.corpus) for token in self.corpus.tokens[:_WARM_UP_WORDS].tolist()]
        sentences: list[list[str]] = []
        for word in opening:
            if word == BEGIN_SENTENCE:
                sentences.append([])
            elif word != END_SENTENCE:
                sentences[-1].append(word)
        model.warm_up(sentences[:_WARM_UP_SENTENCES])
        super().save(model, folder)

    def _new_model(self) -> ELMo:
        return ELMo(vocab_size=self.vocab_size, **self.recipe.model)

    def _adopt(self, model: ELMo) -> ELMo:
        if model.softmax is None:  # the published files have none
            model.config = replace(model.config, vocab_size=self.vocab_size)
            model.softmax = nn.Linear(model.config.projection_size, self.vocab_size)
        return model

    def _prepare(self) -> None:
        super()._prepare()
        self._counts[self._special(vocabulary.UNKNOWN)] += len(self.corpus.tokens) - self._counts.sum()
        self.model.mix.requires_grad_(False)  # only a task can teach it

    def _encode(self, sentences: Sequence[str], writer: CorpusWriter) -> Iterator[list[int]]:
        unknown, begin, end = (self._special(token) for token in (vocabulary.UNKNOWN, *_MARKERS))
        rare = cache(writer.spell)
        for text, encoding in zip(sentences, self.tokenizer.encode_batch(sentences), strict=True):
            words = zip(encoding.ids, encoding.offsets, strict=True)
            ids = [rare(text[start:stop]) if number == unknown else number for number, (start, stop) in words]
            yield [begin, *ids, end] if ids else []

    def _word(self, token: int, corpus: Corpus) -> str:
        return str(self.tokenizer.id_to_token(token)) if token < self.vocab_size else corpus.rare_word(token)

    def _labels(self, windows: Ids) -> Ids:
        targets = windows[..., 1:]
        return np.where(targets < self.vocab_size, targets, self._special(vocabulary.UNKNOWN))

    def _window(self, windows: Ids, corpus: Corpus) -> tuple[Tensor, Tensor]:
        inputs = windows[..., :-1]
        distinct, rows = np.unique(inputs, return_inverse=True)
        words = (self._word(token, corpus) for token in distinct.tolist())
        spellings = spell(words, self.model.config.max_characters)
        return spellings[torch.from_numpy(rows).reshape(inputs.shape)], torch.from_numpy(
            self._labels(windows)
        )
