"""What the objectives share: a tokenizer, a corpus on disk, and the shape of a job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from fastlm.inference.finetuned.model import HEAD_FILE, TASK_FILE
from fastlm.models import checkpoint
from fastlm.text import vocabulary
from fastlm.text.corpus import Corpus, CorpusWriter
from fastlm.text.source import Source
from fastlm.text.splitting import passages
from fastlm.text.tokenizer_files import read_tokenizer
from fastlm.training.job import Job, MicroBatch
from fastlm.training.recipes import Recipe

Files = dict[str, bytes]
Tokenizers = dict[str, Callable[[Source, int], Tokenizer]]
_FEWEST_TOKENS = 10
_EVALUATION_TOKENS = 8192  # at once
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def sample(source: Source, vocab_size: int) -> list[str]:
    """Enough text to train a tokenizer on. More would cost memory and hardly change it."""
    return source.sample(max(8 << 20, 400 * vocab_size))


class Objective(ABC):
    """Made from a tokenizer's files and a trained model, or None for a new one."""

    model_class: ClassVar[Any]
    tokenizers: ClassVar[Tokenizers]  # the usual kind comes first
    keeps_rare_words: ClassVar[bool] = False

    def __init__(self, recipe: Recipe, files: Files, model: Any = None) -> None:
        tokenizer = read_tokenizer(files, getattr(model and model.config, "family", ""))
        if tokenizer is None:
            raise ValueError("the model that the tokenizer was to come from has no tokenizer.json")
        self.recipe, self.tokenizer = recipe, tokenizer
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        self.carried: dict[str, Tensor] = {}
        self.model = self._new_model() if model is None else self._adopt(model)
        # A fine-tuned ELMo's head does not fit the weights once they have moved.
        self.model.companions = {name: x for name, x in files.items() if name not in (TASK_FILE, HEAD_FILE)}
        self.length = min(recipe.length, getattr(self.model.config, "max_length", recipe.length))
        if self.vocab_size > self.model.config.vocab_size:
            raise ValueError("the model's tokenizer has more tokens than the model has embeddings")

    @classmethod
    def tokenizer_files(cls, source: Source, recipe: Recipe, model: Any) -> Files:
        """Those of the trained model, of the model that the recipe names, or of a newly trained tokenizer."""
        if model is not None and model.config.vocab_size:
            return model.companions
        name = recipe.tokenizer or next(iter(cls.tokenizers))
        if name in cls.tokenizers:
            return vocabulary.tokenizer_files(cls.tokenizers[name](source, recipe.vocab_size))
        choices = f"--tokenizer takes {', '.join(cls.tokenizers)} or a saved model"
        if name in ("bpe", "wordpiece", "characters", "words"):
            raise ValueError(f"{cls.model_class.__name__} cannot use {name}; {choices}")
        try:
            files = checkpoint.read_companions(checkpoint.resolve(name))
        except OSError as error:
            raise OSError(f"{choices}: {error}") from error
        return {name: content for name, content in files.items() if name in _TOKENIZER_FILES}

    def write(self, texts: Iterable[Iterable[str]], folder: Path) -> None:
        """Tokenises the pieces of each text."""
        with CorpusWriter(folder, self.vocab_size, self.keeps_rare_words) as writer:
            for text in texts:
                self._write_text(text, writer)
                writer.end_document()

    def job(self, corpus: Corpus, held_out: Corpus) -> Job:
        if (fewest := min(len(corpus.tokens), len(held_out.tokens))) < _FEWEST_TOKENS:
            raise ValueError(
                f"too little text: training and the held-out last tenth need {_FEWEST_TOKENS} tokens each, "
                f"and one has {fewest}"
            )
        self.corpus, self.held_out = corpus, held_out
        self._prepare()
        return Job(
            model=self.model, batch=self.batch, evaluate=self.evaluate, save=self.save, carried=self.carried
        )

    @abstractmethod
    def batch(self, step: int, part: int, parts: int) -> MicroBatch: ...

    @abstractmethod
    def evaluate(self) -> dict[str, float]: ...

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    @abstractmethod
    def _new_model(self) -> Any: ...

    def _adopt(self, model: Any) -> Any:
        if model.config.task or not model.config.lm_head:
            raise ValueError(
                "--from needs a language model; this one was fine-tuned or has no head for words"
            )
        return model

    def _prepare(self) -> None:
        """Runs once the corpora are there."""
        self._counts = np.array(self.corpus.counts)

    def _write_text(self, text: Iterable[str], writer: CorpusWriter) -> None:
        for piece in text:
            found = passages(piece)
            encoded = self._encode([sentence for passage in found for sentence in passage], writer)
            writer.add(islice(encoded, len(passage)) for passage in found)

    def _encode(self, sentences: Sequence[str], writer: CorpusWriter) -> Iterator[list[int]]:
        encodings: list[Encoding] = self.tokenizer.encode_batch_fast(sentences, add_special_tokens=False)
        return (encoding.ids for encoding in encodings)

    def _special(self, *spellings: str) -> int:
        for token in spellings:
            if (number := self.tokenizer.token_to_id(token)) is not None:
                return number
        raise ValueError(f"{self.model_class.__name__} needs a tokenizer that has the token {spellings[0]}")

    def _random(self, step: int) -> np.random.Generator:
        return np.random.default_rng([step, self.recipe.seed])

    def _evaluation_rows(self) -> int:
        return max(1, min(self.recipe.batch_size, _EVALUATION_TOKENS // self.length))

    def _unigram_loss(self, targets: NDArray[Any]) -> float:
        """That of predicting each target by its count in the training text, plus one."""
        return float(np.log(self._counts.sum() + len(self._counts)) - np.log1p(self._counts[targets]).mean())
