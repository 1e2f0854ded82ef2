"""Vectors for texts and for their words."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from fastlm.inference.batches import batch_tokens, by_length, per_token, run
from fastlm.inference.pooling import Pooling
from fastlm.inference.results import WordVectors
from fastlm.inference.rows import Frame, Window, cut_rows, token_ids, windows
from fastlm.inference.words import Pieces, Words, pieces_of
from fastlm.models.base import Transformer
from fastlm.models.elmo import ELMo
from fastlm.models.output import Output
from fastlm.nn.packing import move

Layer = int | Sequence[float] | None  # one layer, a weight for each, or the model's own choice
_ELMO_WINDOW = 2048  # words; ELMo has no limit of its own, but its gates take up to 128 KB a word


def sentence_vectors(
    model: Transformer, tokenizer: Tokenizer, frame: Frame, pooling: Pooling, texts: Sequence[str]
) -> Tensor:
    texts = [pooling.prompt + text for text in texts]
    ids = token_ids(tokenizer, [text.lower() for text in texts] if pooling.lowercase else texts)
    rows = cut_rows(frame, [ids], pooling.limit)
    vectors = torch.zeros(len(rows), pooling.width, dtype=torch.float32, device=model.device)
    for indices, out in run(model, rows):
        plan = np.array([indices, [len(rows[index].ids) for index in indices]])
        places, lengths = move(torch.from_numpy(plan), model.device)
        vectors.index_copy_(0, places, pooling(out["last_hidden_state"], lengths))
    return vectors.cpu()


def word_vectors(
    model: Transformer, tokenizer: Tokenizer, frame: Frame, texts: Sequence[Words], layer: Layer
) -> list[WordVectors]:
    weights = _layer_weights(layer, model.config.layers + 1)

    def read(out: Output) -> Tensor:
        return out.last_hidden_state if weights is None else _weighted_sum(out.hidden_states, weights)

    pieces, width = pieces_of(tokenizer, texts), model.config.width
    ids = [text.ids for text in pieces]
    states = per_token(model, frame, ids, read, width, output_hidden_states=weights is not None)
    states.reverse()  # so that each is freed once pooled
    return [
        WordVectors(words.strings(), words.spans, _word_means(states.pop(), tokens))
        for words, tokens in zip(texts, pieces, strict=True)
    ]


def _word_means(states: Tensor, pieces: Pieces) -> Tensor:
    counts = pieces.last - pieces.first
    starts = counts.cumsum() - counts
    members = np.arange(counts.sum()) + np.repeat(pieces.first - starts, counts)
    return F.embedding_bag(torch.from_numpy(members), states, torch.from_numpy(starts), mode="mean")


def elmo_sentence_vectors(model: ELMo, texts: Sequence[Words]) -> Tensor:
    vectors = torch.zeros(len(texts), 2 * model.config.projection_size, dtype=torch.float32, device="cpu")
    for index, _, states in _run_elmo(model, [words.strings() for words in texts], None):
        vectors[index] += states.sum(0) / len(texts[index].spans)
    return vectors


def elmo_word_vectors(model: ELMo, texts: Sequence[Words], layer: Layer) -> list[WordVectors]:
    width, weights = 2 * model.config.projection_size, _layer_weights(layer, model.config.layers + 1)
    found = [
        WordVectors(x.strings(), x.spans, torch.empty(len(x.spans), width, dtype=torch.float32, device="cpu"))
        for x in texts
    ]
    for index, window, states in _run_elmo(model, [text.words for text in found], weights):
        found[index].vectors[window.tokens][window.kept] = states
    return found


def _run_elmo(
    model: ELMo, texts: Sequence[list[str]], weights: list[float] | None
) -> Iterator[tuple[int, Window, Tensor]]:
    """A text's index, one of its windows, and the vectors of that window's kept words."""
    parts = [(n, window) for n, words in enumerate(texts) for window in windows(len(words), _ELMO_WINDOW)]
    rows = [texts[n][window.tokens] for n, window in parts]
    for indices in by_length([len(row) for row in rows], batch_tokens(model.device)):
        out = model(model.encode([rows[index] for index in indices]))
        batch = out.mixed.float() if weights is None else _weighted_sum(out.layers, weights)
        for index, states in zip(indices, batch.cpu(), strict=True):
            yield *parts[index], states[parts[index][1].kept]


def _layer_weights(layer: Layer, count: int) -> list[float] | None:
    if layer is None:
        return None
    if not hasattr(layer, "__len__"):
        if not -count <= operator.index(layer) < count:
            raise ValueError(f"the model has layers 0 (the embeddings) to {count - 1}, not {layer}")
        return [float(index == layer % count) for index in range(count)]
    weights = [float(weight) for weight in np.ravel(layer)]
    if len(weights) != count or not any(weights) or not np.isfinite(weights).all():
        raise ValueError(f"give {count} finite weights, not all zero: the embeddings', then each layer's")
    return weights


def _weighted_sum(layers: Sequence[Tensor], weights: list[float]) -> Tensor:
    first, *rest = (weight * x.float() for weight, x in zip(weights, layers, strict=True) if weight)
    return sum(rest, first)
