"""A few lines that show what a newly trained model makes of held-out text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fastlm.inference import load
from fastlm.inference.words import Words, split_words
from fastlm.text.splitting import documents

_SENTENCES, _WORDS = 200, 12
_SHOWN = 3


def sample(kind: str, folder: Path, held_out: Sequence[str]) -> Iterator[str]:
    found = dict.fromkeys(line for text in held_out for document in documents(text) for line in document)
    sentences = [_opening(words, _WORDS) for words in split_words(list(found)) if words.spans]
    # Prose first: long sentences made of words, rather than rules, tables or code.
    sentences.sort(key=lambda words: -sum(word.isalpha() for word in words.strings()))
    if sentences:
        show = {"elmo": _neighbours, "gpt": _continuations, "bert": _fillings}[kind]
        yield from show(load(folder), sentences[:_SENTENCES])


def _opening(words: Words, count: int) -> Words:
    spans = words.spans[:count]
    return Words(words.text[: spans[-1][1]], spans)


def _continuations(lm: Any, sentences: list[Words]) -> Iterator[str]:
    for words in sentences[:_SHOWN]:
        prompt = _opening(words, 4).text
        if room := min(24, max(0, lm.model.config.max_length - len(lm.tokenizer.encode(prompt)))):
            yield f"continues {prompt!r} with {lm.generate(prompt, room, 0.7, top_k=20, seed=0)!r}"


def _fillings(lm: Any, sentences: list[Words]) -> Iterator[str]:
    for words in sentences[:_SHOWN]:
        start, end = words.spans[len(words.spans) // 2]
        text = f"{words.text[:start]}[MASK]{words.text[end:]}"
        if len(lm.tokenizer.encode(text)) <= lm.model.config.max_length:
            guesses = ", ".join(repr(guess.text) for guess in lm.fill(text, 3)[0])
            yield f"fills {text!r} with {guesses} (it was {words.text[start:end]!r})"


def _neighbours(lm: Any, sentences: list[Words]) -> Iterator[str]:
    """Compares words by their mean vector in the top layer, which spelling alone does not decide."""
    uses: dict[str, list[torch.Tensor]] = {}
    for found in lm.embed_tokens([words.strings() for words in sentences], lm.model.config.layers):
        for word, vector in zip(found.words, found.vectors, strict=True):
            uses.setdefault(word, []).append(vector)
    names = sorted(uses, key=lambda word: -len(uses[word]))
    means = torch.stack([torch.stack(uses[word]).mean(0) for word in names])
    means = torch.nn.functional.normalize(means - means.mean(0))
    for index in [index for index, word in enumerate(names) if word.isalpha()][: 4 * _SHOWN : 4]:
        nearest = [
            other for other in (means @ means[index]).argsort(descending=True).tolist() if other != index
        ]
        yield f"puts {names[index]!r} nearest to {', '.join(repr(names[other]) for other in nearest[:4])}"
