"""`predict` for a fine-tuned model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastlm.inference import heads
from fastlm.inference.arguments import strings_or_lists
from fastlm.inference.files import table_inputs
from fastlm.inference.finetuned.elmo import ELMoTask
from fastlm.inference.finetuned.model import FORMAT_VERSION, TASK_FILE, TaskModel, by_example
from fastlm.inference.finetuned.transformer import TransformerTask
from fastlm.inference.language_model import LanguageModel
from fastlm.inference.results import Classification
from fastlm.inference.words import split_words
from fastlm.models.elmo import ELMo
from fastlm.text.tables import Table
from fastlm.text.tasks.examples import Example, read_inputs
from fastlm.text.tasks.task import Task
from fastlm.text.tokenizer_files import settings


def with_task(lm: LanguageModel) -> LanguageModel:
    """`lm` itself, unless it was fine-tuned by fastlm and still has that head."""
    base = lm.model
    if TASK_FILE not in base.companions:
        return lm
    fields = settings(base.companions, TASK_FILE)
    if (version := fields.pop("fastlm_format", None)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{TASK_FILE} has format {version!r}; this fastlm reads up to {FORMAT_VERSION}")
    try:
        task = Task(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the model's {TASK_FILE} is damaged: {error}") from None
    if isinstance(base, ELMo):
        return FineTuned(lm, ELMoTask.trained(base, task))
    if (base.config.task, base.config.labels) != (task.head, task.outputs):
        return lm
    return FineTuned(lm, TransformerTask(base, task, lm.tokenizer))


class FineTuned(LanguageModel):
    """`task` names the columns and labels that it was trained on."""

    def __init__(self, lm: LanguageModel, task_model: TaskModel) -> None:
        super().__init__(lm.model, lm.tokenizer)
        self.task, self._task_model = task_model.task, task_model.eval()

    @torch.inference_mode()
    def predict(self, texts: str | Iterable[str | Sequence[Any]]) -> Any:
        """As for any model with a head. For multiple choice, an input is (context, [choice, ...])."""
        if self.task.kind == "span":
            return super().predict(texts)
        listed = strings_or_lists(texts if isinstance(texts, str) else map(_flat, texts))
        results = self._tag(listed) if self.task.kind == "tagging" else self._classify(listed)
        return results[0] if isinstance(texts, str) else results

    def head(self) -> str:
        return self.task.head

    def inputs_of(self, table: Table, columns: Sequence[str] = ()) -> list[Any]:
        """What `predict` takes for each row: from `columns`, or else from those that it was trained on."""
        task = self.task
        if task.kind != "choice":
            return table_inputs(table, columns, task.head, task.texts)
        if columns:
            task = replace(
                task, texts=tuple(columns[: len(task.texts)]), choices=tuple(columns[len(task.texts) :])
            )
        return [[*example.texts, *example.choices] for example in read_inputs(task, table)]

    def _scores(self, examples: Sequence[Example]) -> dict[int, Tensor]:
        items = self._task_model.encode(examples)
        return by_example(items, self._task_model.score(items))

    def _tag(self, texts: list[Any]) -> list[Any]:
        split = split_words(texts)
        scores = self._scores([Example(tuple(words.strings())) for words in split])
        labels = self.task.labels
        return [heads.entities(x, scores[n], labels) if n in scores else [] for n, x in enumerate(split)]

    def _classify(self, texts: list[Any]) -> list[Classification]:
        task, examples = self.task, [self._example(n, text) for n, text in enumerate(texts, 1)]
        scores = self._scores(examples)
        if task.numeric:
            values = (task.offset + task.scale * own.double() for own in scores.values())
            return [heads.classifications(value, task.outputs)[0] for value in values]
        counts = [len(example.choices) or len(task.labels) for example in examples]
        return [heads.classifications(scores[n][:, :k], task.labels[:k])[0] for n, k in enumerate(counts)]

    def _example(self, number: int, text: str | list[str]) -> Example:
        parts = (text,) if isinstance(text, str) else tuple(text)
        task, count = self.task, len(self.task.texts)
        if task.kind == "choice":
            if not 2 <= len(parts) - count <= len(task.labels):
                expected = f"{count} context text{'s' * (count != 1)}, then 2 to {len(task.labels)} choices"
                raise ValueError(f"input {number} has {len(parts)} texts; this model takes {expected}")
        elif len(parts) != count:
            expected = "a list of pairs of texts" if count == 2 else "single texts"
            raise ValueError(f"input {number} does not fit: this model was trained on {expected}")
        return Example(parts[:count], parts[count:])


def _flat(text: Any) -> Any:
    if not isinstance(text, list | tuple):
        return text
    return [x for part in text for x in (part if isinstance(part, list | tuple) else [part])]
