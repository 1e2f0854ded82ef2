"""What each model learns from text: its tokenizer, its corpus and a stream of losses."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice, pairwise

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from fastlm.models.bert import BERT
from fastlm.models.char_cnn import BEGIN_SENTENCE, END_SENTENCE, spell
from fastlm.models.elmo import ELMo
from fastlm.models.gpt import GPT
from fastlm.nn import truncated_bptt
from fastlm.text import vocabulary
from fastlm.text.corpus import Corpus
from fastlm.text.splitting import documents
from fastlm.training.batches import BertIds, Ids, SentencePairs, random_windows, stream_windows
from fastlm.training.memory_loop import Step
from fastlm.training.recipes import Recipe

_WARM_UP_SENTENCES, _WARM_UP_WORDS = 8, 100
# Byte-level BPE never merges across this cut, so the pieces can be encoded apart.
_LINE_END = re.compile(r"(?<=\S)(?=\n)")


class Objective(ABC):
    """Made from the training texts and a recipe: trains a tokenizer on them and builds an untrained model."""

    model: ELMo | GPT | BERT
    tokenizer: Tokenizer
    recipe: Recipe

    def corpus(self, texts: Sequence[str]) -> Corpus:
        return Corpus.build([document for text in texts for document in documents(text)], self._encode)

    @abstractmethod
    def steps(self, corpus: Corpus, seed: int) -> Iterator[Step]:
        """An endless stream. Batch n depends on the seed and n alone, and is run only when asked for."""

    def finish(self, corpus: Corpus) -> None:
        """Readies the trained model for saving."""
        self.model.companions = vocabulary.tokenizer_files(self.tokenizer)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]


class NextToken(Objective):
    model: GPT

    def __init__(self, texts: Sequence[str], recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = vocabulary.train_byte_pairs(texts, recipe.vocab_size)
        size, end = self.tokenizer.get_vocab_size(), self.tokenizer.token_to_id(vocabulary.END_OF_TEXT)
        self.model = GPT(vocab_size=size, max_length=recipe.length, bos_id=end, eos_id=end, **recipe.model)

    def corpus(self, texts: Sequence[str]) -> Corpus:
        return Corpus.build(
            [[*_LINE_END.split(text), vocabulary.END_OF_TEXT] for text in texts], self._encode
        )

    def steps(self, corpus: Corpus, seed: int) -> Iterator[Step]:
        for random in _generators(seed):
            ids = torch.from_numpy(random_windows(corpus, self.recipe.batch_size, self.recipe.length, random))
            yield Step(self.model(ids, labels=ids).loss, ids.numel())


class MaskedPairs(Objective):
    model: BERT

    def __init__(self, texts: Sequence[str], recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = vocabulary.train_word_pieces(texts, recipe.vocab_size)
        ids = self.tokenizer.get_vocab()
        specials = [ids[token] for token in vocabulary.BERT_SPECIALS]
        size, (pad, _, cls, sep, mask) = len(ids), specials
        self.ids = BertIds(pad, cls, sep, mask, words=np.setdiff1d(np.arange(size), specials))
        self.model = BERT(vocab_size=size, max_length=recipe.length, pad_id=pad, **recipe.model)

    def steps(self, corpus: Corpus, seed: int) -> Iterator[Step]:
        pairs = SentencePairs(corpus, self.ids, self.recipe.length)
        return (self._step(pairs.batch(self.recipe.batch_size, random)) for random in _generators(seed))

    def _step(self, batch: dict[str, Ids]) -> Step:
        loss = self.model(**{name: torch.from_numpy(ids) for name, ids in batch.items()}).loss
        return Step(loss, int(batch["attention_mask"].sum()))


class BothDirections(Objective):
    """Its corpus numbers every word, since ELMo reads the spelling even of words that it cannot predict."""

    model: ELMo

    def __init__(self, texts: Sequence[str], recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = vocabulary.train_words(texts, recipe.vocab_size, [BEGIN_SENTENCE, END_SENTENCE])
        self.numbers: dict[str, int] = self.tokenizer.get_vocab()
        self.model = ELMo(vocab_size=len(self.numbers), **recipe.model)

    def steps(self, corpus: Corpus, seed: int) -> Iterator[Step]:
        rows, length, words = self.recipe.batch_size, self.recipe.length, self._words()
        windows = (self._window(stream_windows(corpus, rows, length, seed, step), words) for step in count())
        losses = truncated_bptt(lambda window, state: self.model.language_model_loss(*window, state), windows)
        return (Step(loss, rows * length) for loss, _ in losses)

    def finish(self, corpus: Corpus) -> None:
        words, starts = self._words(), corpus.sentence_starts
        spans = islice(pairwise(starts), _WARM_UP_SENTENCES)
        sentences = [corpus.tokens[start + 1 : end - 1][:_WARM_UP_WORDS] for start, end in spans]
        self.model.warm_up([[words[number] for number in sentence] for sentence in sentences])
        super().finish(corpus)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        sentences = (
            [BEGIN_SENTENCE, *(text[start:end] for start, end in encoding.offsets), END_SENTENCE]
            for text, encoding in zip(texts, self.tokenizer.encode_batch(texts), strict=True)
        )
        return [[self.numbers.setdefault(word, len(self.numbers)) for word in words] for words in sentences]

    def _words(self) -> list[str]:
        return sorted(self.numbers, key=self.numbers.__getitem__)

    def _window(self, numbers: Ids, words: list[str]) -> tuple[Tensor, Tensor]:
        config, inputs, targets = self.model.config, numbers[..., :-1], numbers[..., 1:]
        distinct, rows = np.unique(inputs, return_inverse=True)
        spellings = spell((words[number] for number in distinct), config.max_characters)
        labels = np.where(targets < config.vocab_size, targets, self.numbers[vocabulary.UNKNOWN])
        return spellings[torch.from_numpy(rows).view(inputs.shape)], torch.from_numpy(labels)


def _generators(seed: int) -> Iterator[np.random.Generator]:
    return (np.random.default_rng([seed, step]) for step in count())


OBJECTIVES: dict[str, Callable[[Sequence[str], Recipe], Objective]] = {
    "elmo": BothDirections,
    "gpt": NextToken,
    "bert": MaskedPairs,
}
