"""How well a model predicts a text."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from fastlm.inference.batches import run
from fastlm.inference.rows import Row, token_ids
from fastlm.inference.words import split_words
from fastlm.models.char_cnn import BEGIN_SENTENCE, END_SENTENCE
from fastlm.models.elmo import ELMo
from fastlm.models.gpt import GPT
from fastlm.nn.packing import move
from fastlm.text.splitting import documents

_LOGITS_AT_ONCE = 1 << 24
_ELMO_STEPS = 512


def gpt_perplexity(
    model: GPT, tokenizer: Tokenizer, text: str, window: int | None, stride: int | None
) -> float:
    limit = model.config.max_length
    window = limit if window is None else window
    stride = window if stride is None else stride
    if not 2 <= window <= limit:
        raise ValueError(
            f"the window must hold from 2 to {limit:,} tokens, the model's limit, not {window:,}"
        )
    if not 1 <= stride <= window:
        raise ValueError(f"the stride must be from 1 to the window's {window:,} tokens, not {stride:,}")
    (ids,) = token_ids(tokenizer, [text])
    if len(ids) < 2:
        raise ValueError(f"perplexity needs a text of at least two tokens, not {len(ids)}")
    # A later window scores only what the one before did not reach, and no window scores its first token.
    seen = max(1, window - stride)
    starts = range(0, max(1, len(ids) - seen), stride)
    total, count = torch.zeros((), dtype=torch.float64, device=model.device), 0
    for first in range(0, len(starts), 256):  # a short stride would otherwise hold every window at once
        some = starts[first : first + 256]
        rows = [Row(ids[start : start + window]) for start in some]
        for indices, out in run(model, rows):
            for index, hidden in zip(indices, out.last_hidden_state, strict=True):
                row, known = rows[index].ids, seen if some[index] else 1
                total += _surprise(model, hidden[known - 1 : len(row) - 1], row[known:])
                count += len(row) - known
    return float((total / count).exp())


def _surprise(model: GPT, hidden: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
    rows = max(1, _LOGITS_AT_ONCE // model.config.vocab_size)
    targets = move(torch.tensor(tokens, device="cpu"), model.device)
    parts = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack(
        [F.cross_entropy(model.lm_logits(x).float(), y, reduction="sum") for x, y in parts]
    ).sum()


def elmo_perplexity(model: ELMo, tokenizer: Tokenizer, text: str) -> float:
    """Over both directions, reading the text as one stream of marked sentences, as training does."""
    if model.config.vocab_size != tokenizer.get_vocab_size():
        raise ValueError("this ELMo has no trained head for perplexity: a softmax over a saved vocabulary")
    sentences = split_words([sentence for document in documents(text) for sentence in document])
    words = [word for found in sentences for word in (BEGIN_SENTENCE, *found.strings(), END_SENTENCE)]
    if not words:
        raise ValueError("perplexity needs a text of at least one word")
    numbers = tokenizer.get_vocab()
    unknown = numbers[tokenizer.model.unk_token]
    total, state = torch.zeros((), dtype=torch.float64, device=model.device), None
    streams = words, words[::-1]
    for start in range(0, len(words) - 1, _ELMO_STEPS):
        both = [stream[start : start + _ELMO_STEPS + 1] for stream in streams]
        labels = torch.tensor([[[numbers.get(word, unknown) for word in part[1:]]] for part in both])
        loss, state = model.language_model_loss(model.encode(both)[:, None, :-1], labels, state)
        total += loss.double() * labels.shape[2]
    return float(torch.exp(total / (len(words) - 1)))
