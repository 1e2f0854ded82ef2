"""Batches of real English that need no download: Python's reference manual."""

import functools
import random
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastlm.text.splitting import documents
from fastlm.text.vocabulary import MASK, train_word_pieces, train_words

_IGNORED = -100


@functools.cache
def _paragraphs() -> list[str]:
    """Unwrapped, and without headings and short scraps of code."""
    found = (" ".join(lines) for topic in topics.values() for lines in documents(topic))
    return list(dict.fromkeys(paragraph for paragraph in found if len(paragraph.split()) >= 10))


def sentence_pairs(count: int, longest: int, vocabulary: int) -> dict[str, Tensor]:
    """BERT's pretraining batch, padded to its longest row. A "sentence" is a paragraph, cut to fit."""
    paragraphs, generator = _paragraphs(), random.Random(0)
    tokenizer = train_word_pieces(paragraphs, vocabulary)
    tokenizer.enable_truncation(longest)
    firsts = generator.sample(range(len(paragraphs) - 1), count)
    pairs = [
        (paragraphs[first], generator.choice(paragraphs) if row % 2 else paragraphs[first + 1])
        for row, first in enumerate(firsts)
    ]
    rows = tokenizer.encode_batch(pairs)
    ids, types, mask, special = (
        pad_sequence([torch.tensor(getattr(row, field)) for row in rows], batch_first=True)
        for field in ("ids", "type_ids", "attention_mask", "special_tokens_mask")
    )
    chosen = (torch.rand(ids.shape) < 0.15) & (mask > special)
    return {
        "input_ids": ids.masked_fill(chosen, tokenizer.token_to_id(MASK)),
        "attention_mask": mask,
        "token_type_ids": types,
        "labels": ids.masked_fill(~chosen, _IGNORED),
        "next_sentence_label": torch.arange(count) % 2,
    }


def word_windows(batch: int, steps: int, vocabulary: int) -> tuple[list[list[str]], Tensor]:
    """`batch` forward windows, then as many reversed ones from elsewhere, and the ids of their next words."""
    text, generator = " ".join(_paragraphs()), random.Random(0)
    encoded = train_words([text], vocabulary).encode(text)
    stream = [(text[start:end], id) for (start, end), id in zip(encoded.offsets, encoded.ids, strict=True)]
    starts = generator.sample(range(len(stream) - steps), 2 * batch)
    windows = [stream[at : at + steps + 1][:: 1 if row < batch else -1] for row, at in enumerate(starts)]
    words = [[word for word, _ in window[:-1]] for window in windows]
    return words, torch.tensor([[id for _, id in window[1:]] for window in windows])
