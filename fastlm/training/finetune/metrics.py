"""How well a task model does on held-out examples."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.inference import heads
from fastlm.inference.finetuned.model import TaskModel, by_example
from fastlm.inference.finetuned.transformer import TransformerTask
from fastlm.inference.words import split_words
from fastlm.text.tasks.examples import Example
from fastlm.text.tasks.task import Task
from fastlm.training.finetune.data import Data


def metrics(model: TaskModel, data: Data, scores: Sequence[Tensor]) -> dict[str, float]:
    """`scores` are the held-out items'."""
    task = model.task
    if task.kind == "span":
        assert isinstance(model, TransformerTask)
        return _answer_metrics(model, [data.examples[n] for n in {x.example: None for x in data.held_out}])
    joined = by_example(data.held_out, scores)
    examples = [data.examples[number] for number in joined]
    if task.kind == "tagging":
        return _tag_metrics(task, examples, list(joined.values()))
    wanted = [example.target for example in examples]
    if task.numeric:
        return number_metrics([task.offset + task.scale * float(own) for own in joined.values()], wanted)
    found = class_metrics([int(own.argmax()) for own in joined.values()], wanted)
    return {"accuracy": found["accuracy"]} if task.kind == "choice" else found


def class_metrics(found: Sequence[int], wanted: Sequence[int]) -> dict[str, float]:
    right = Counter(a for a, b in zip(found, wanted, strict=True) if a == b)
    macro_f1 = fmean(2 * right[label] / count for label, count in Counter([*found, *wanted]).items())
    return {"accuracy": right.total() / len(wanted), "macro_f1": macro_f1}


def number_metrics(found: Sequence[float], wanted: Sequence[float]) -> dict[str, float]:
    both = torch.tensor([found, wanted], dtype=torch.float64)
    ranks = torch.from_numpy(np.stack([_ranks(found), _ranks(wanted)]))
    pearson, spearman = (float(x.corrcoef()[0, 1]) if len(found) > 1 else math.nan for x in (both, ranks))
    return {"pearson": pearson, "spearman": spearman, "rmse": float(F.mse_loss(*both).sqrt())}


def _ranks(values: Sequence[float]) -> Any:
    """Ties share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def overlap_f1(found: Counter[Any], wanted: Counter[Any]) -> float:
    size = found.total() + wanted.total()
    return 2 * (found & wanted).total() / size if size else math.nan


def _tag_metrics(task: Task, examples: Sequence[Example], scores: Sequence[Tensor]) -> dict[str, float]:
    """An entity counts if its kind and both its ends are right."""
    sentences = split_words([example.texts for example in examples])
    wanted = [F.one_hot(torch.tensor(example.target), len(task.labels)).float() for example in examples]

    def entities(logits: Sequence[Tensor]) -> Counter[Any]:
        each = (heads.entities(words, own, task.labels) for words, own in zip(sentences, logits, strict=True))
        return Counter((n, x.label, x.start, x.end) for n, found in enumerate(each) for x in found)

    right = torch.cat(list(scores)).argmax(1) == torch.cat(wanted).argmax(1)
    return {"f1": overlap_f1(entities(scores), entities(wanted)), "accuracy": float(right.double().mean())}


def _answer_metrics(model: TransformerTask, examples: Sequence[Example]) -> dict[str, float]:
    """Over the questions that have answers, each by its nearest one, in lower-case words."""
    examples = [example for example in examples if example.target]
    if not examples:
        return {}
    questions, contexts = ([example.texts[column] for example in examples] for column in (0, 1))
    assert model.encode.tokenizer is not None
    answers = heads.answer(model.base, model.encode.tokenizer, questions, contexts)
    exact, overlaps = [], []
    for answer, example in zip(answers, examples, strict=True):
        texts = [answer.text, *(example.texts[1][start:end] for start, end in example.target)]
        found, *wanted = (_plain(words.strings()) for words in split_words(texts))
        exact.append(found in wanted)
        overlaps.append(max(overlap_f1(Counter(found), Counter(words)) for words in wanted))
    return {"exact_match": fmean(exact), "f1": fmean(overlaps)}


def _plain(words: list[str]) -> list[str]:
    return [word.casefold() for word in words if word.isalnum()] or words
