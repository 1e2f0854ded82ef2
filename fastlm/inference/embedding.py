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
from fastlm.inference.rows import Frame, cut_rows, token_ids
from fastlm.inference.words import Pieces, Words, pieces_of
from fastlm.models.base import Transformer
from fastlm.models.elmo import ELMo
from fastlm.models.output import Output
from fastlm.nn.packing import move

Layer = int | Sequence[float] | None  # one layer, a weight for each, or the model's own choice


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
    for indices, states in _run_elmo(model, texts, None):
        lengths = torch.tensor([[len(texts[index].spans)] for index in indices], device="cpu")
        vectors[indices] = states.sum(1).cpu() / lengths
    return vectors


def elmo_word_vectors(model: ELMo, texts: Sequence[Words], layer: Layer) -> list[WordVectors]:
    width = 2 * model.config.projection_size
    vectors = [torch.empty(len(words.spans), width, dtype=torch.float32, device="cpu") for words in texts]
    for indices, states in _run_elmo(model, texts, _layer_weights(layer, model.config.layers + 1)):
        for index, row in zip(indices, states.cpu(), strict=True):
            vectors[index].copy_(row[: len(vectors[index])])
    return [WordVectors(words.strings(), words.spans, x) for words, x in zip(texts, vectors, strict=True)]


def _run_elmo(
    model: ELMo, texts: Sequence[Words], weights: list[float] | None
) -> Iterator[tuple[list[int], Tensor]]:
    for indices in by_length([len(words.spans) for words in texts], batch_tokens(model.device)):
        out = model(model.encode([texts[index].strings() for index in indices]))
        yield indices, out.mixed.float() if weights is None else _weighted_sum(out.layers, weights)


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
