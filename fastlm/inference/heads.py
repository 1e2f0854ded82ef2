"""Results from the task heads: labels, entities and answers."""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from fastlm.inference.batches import per_token, run
from fastlm.inference.results import Answer, Classification, Entity
from fastlm.inference.rows import Frame, Row, cut_rows, token_ids, windows
from fastlm.inference.words import Words, pieces_of, split_words
from fastlm.models.base import Transformer

# Tokens, as in BERT's SQuAD recipe. Heads trained by it miss answers that lie further into a window.
_LONGEST_ANSWER, _ANSWER_WINDOW = 30, 384


def classify(
    model: Transformer, tokenizer: Tokenizer, columns: Sequence[Sequence[str]]
) -> list[Classification]:
    """`columns` holds the texts, and for pairs their second texts."""
    frame, config = Frame(tokenizer, len(columns)), model.config
    rows = cut_rows(frame, [token_ids(tokenizer, texts) for texts in columns], config.max_length)
    return classifications(sequence_logits(model, rows), config.labels, config.problem_type)


def sequence_logits(model: Transformer, rows: Sequence[Row]) -> Tensor:
    """(rows, labels) on the host."""
    if (empty := next((number for number, row in enumerate(rows, 1) if not row.ids), None)) is not None:
        raise ValueError(f"text {empty} is empty, and this model needs a token to classify")
    logits = torch.empty(len(rows), len(model.config.labels), dtype=torch.float32, device=model.device)
    for indices, out in run(model, rows):
        logits[indices] = out.logits.float()
    return logits.cpu()


def classifications(
    logits: Tensor, labels: Sequence[str], problem: str | None = None
) -> list[Classification]:
    """`problem` is the config's `problem_type`."""
    if problem == "multi_label_classification":
        scores = logits.sigmoid()
    else:
        scores = logits if problem == "regression" or len(labels) == 1 else logits.softmax(1)
    return [
        Classification(labels[best], row[best], dict(zip(labels, row, strict=True)))
        for best, row in zip(logits.argmax(1).tolist(), scores.tolist(), strict=True)
    ]


def tag(model: Transformer, tokenizer: Tokenizer, texts: Sequence[Words]) -> list[list[Entity]]:
    """A word takes the label of its first piece."""
    pieces, labels = pieces_of(tokenizer, texts), model.config.labels
    logits = per_token(model, Frame(tokenizer), [x.ids for x in pieces], lambda out: out.logits, len(labels))
    found = []
    for words, tokens, scores in zip(texts, pieces, logits, strict=True):
        (read,) = (tokens.last > tokens.first).nonzero()
        spans = [words.spans[word] for word in read]
        found.append(entities(Words(words.text, spans), scores[tokens.first[read]], labels))
    return found


def entities(words: Words, logits: Tensor, labels: Sequence[str]) -> list[Entity]:
    """Joins words by the prefixes B-, I-, E- and S- (or L- and U-). Any other label but O marks one word."""
    scores, best = (x.tolist() for x in logits.softmax(1).max(1))
    groups: list[tuple[str, list[int]]] = []
    unfinished = None
    for word, label in enumerate(labels[index] for index in best):
        prefix, kind = (label[0], label[2:]) if label[1:2] == "-" and label[0] in "BIESLU" else ("S", label)
        if prefix in "IEL" and kind == unfinished:
            groups[-1][1].append(word)
        elif label != "O":
            groups.append((kind, [word]))
        unfinished = kind if prefix in "BI" else None
    spans = [(words.spans[members[0]][0], words.spans[members[-1]][1]) for _, members in groups]
    return [
        Entity(kind, words.text[start:end], start, end, fmean(scores[word] for word in members))
        for (kind, members), (start, end) in zip(groups, spans, strict=True)
    ]


def answer(
    model: Transformer, tokenizer: Tokenizer, questions: Sequence[str], contexts: Sequence[str]
) -> list[Answer]:
    """Each context's best span over all its windows, widened to whole words."""
    frame, limit = Frame(tokenizer, 2), min(model.config.max_length, _ANSWER_WINDOW)
    encodings = tokenizer.encode_batch(contexts, add_special_tokens=False)
    rows, places = [], []
    for n, (question, encoding) in enumerate(zip(token_ids(tokenizer, questions), encodings, strict=True)):
        if len(question) + frame.specials > limit * 3 // 4:
            raise ValueError(f"question {n + 1} leaves too few of a window's {limit} tokens for its context")
        if not (context := encoding.ids):
            raise ValueError(f"the context of question {n + 1} is empty")
        for window in windows(len(context), limit - frame.specials - len(question)):
            rows.append(frame(question, context[window.tokens]))
            places.append((n, window.tokens, frame.slots[1] - 1 + len(question)))
    spans: list[list[tuple[float, int, int, float]]] = [[] for _ in contexts]
    for indices, out in run(model, rows):
        both = torch.stack([out.start_logits, out.end_logits], 1).float().cpu()
        for index, logits in zip(indices, both, strict=True):
            n, tokens, column = places[index]
            logit, first, last, score = _best_span(logits[:, column : column + tokens.stop - tokens.start])
            spans[n].append((logit, tokens.start + first, tokens.start + last, score))
    texts = zip(split_words(contexts), encodings, spans, strict=True)
    return [_in_words(words, encoding, *max(found)[1:]) for words, encoding, found in texts]


def _best_span(logits: Tensor) -> tuple[float, int, int, float]:
    """From (2, tokens) start and end logits: their best sum, its two tokens, and its probability."""
    ends = F.pad(logits[1], (0, _LONGEST_ANSWER - 1), value=-torch.inf).unfold(0, _LONGEST_ANSWER, 1)
    best, place = (logits[0, :, None] + ends).flatten().max(0)
    first, extent = divmod(int(place), _LONGEST_ANSWER)
    return float(best), first, first + extent, float((best - logits.logsumexp(1).sum()).exp())


def _in_words(context: Words, encoding: Encoding, first: int, last: int, score: float) -> Answer:
    offsets = encoding.offsets
    start, end = offsets[first][0], offsets[last][1]
    if touched := [span for span in context.spans if span[0] < end and span[1] > start]:
        start, end = touched[0][0], touched[-1][1]
    return Answer(context.text[start:end], start, end, score)
