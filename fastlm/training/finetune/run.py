"""From a pretrained model and a table to a saved task model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastlm.inference import load
from fastlm.inference.finetuned.elmo import ELMoTask
from fastlm.inference.finetuned.model import TaskModel
from fastlm.inference.finetuned.transformer import TransformerTask
from fastlm.models.bert import BERT
from fastlm.models.elmo import ELMo
from fastlm.text.tables import read_table
from fastlm.text.tasks.columns import infer_task
from fastlm.text.tasks.task import Task
from fastlm.training.finetune.data import Data
from fastlm.training.finetune.objective import Objective
from fastlm.training.finetune.recipe import choose_batch_size, choose_lm_weight, choose_settings
from fastlm.training.loop import Result, Run, Settings, fingerprint


@dataclass(frozen=True)
class Report(Result):
    """`after` holds the held-out metrics."""

    task: Task
    seconds: float  # spent in training steps
    is_main: bool  # False in all of torchrun's processes but the first


def finetune(
    model: str | Path,
    file: str | Path,
    out: str | Path,
    *,
    eval: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """Teaches a Hub model or a folder the task in `file`, and saves it in `out`.

    `options` are those of `prepare`, and any field of `Settings`.
    """
    objective, settings = prepare(model, file, eval=eval, **options)
    task = objective.model.task
    identity = {
        "model": str(model),
        "data": fingerprint([file] if eval is None else [file, eval]),
        "rows": len(objective.data.training),
        "batch_size": objective.batch_size,
        "lm_weight": objective.lm_weight,
        **asdict(task),
    }
    with Run(out, settings, identity, resume=resume, overwrite=overwrite, title=task.kind) as run:
        plan = f"{settings.steps:,} steps of {objective.batch_size}, peak rate {settings.learning_rate:.2g}"
        for line in (task.describe(), *objective.data.notes, plan):
            run.console.print(line)
        result = run.fit(objective.job())
    seconds = objective.tokens(settings.steps) / result.tokens_per_second
    return Report(**vars(result), task=task, seconds=seconds, is_main=run.is_main)


def prepare(
    model: str | Path,
    file: str | Path,
    *,
    eval: str | Path | None = None,
    task: str | None = None,
    text: str | Sequence[str] = (),
    label: str | None = None,
    choice: Sequence[str] = (),
    encoding: str = "utf-8",
    format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    max_length: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lm_weight: float | None = None,
    seed: int = 0,
    **settings: Any,
) -> tuple[Objective, Settings]:
    """Reads and checks everything that a run needs. Columns are given by name, or by number from 1."""
    reading: dict[str, Any] = {"format": format, "delimiter": delimiter, "header": header, "labelled": True}
    table = read_table(file, encoding, **reading)
    evaluation = None if eval is None else read_table(eval, encoding, **reading)
    found = infer_task(table, task, [text] if isinstance(text, str) else text or (), label, choice or ())
    learner = _task_model(model, replace(found, max_length=max_length or 0), seed)
    data = Data.read(learner, table, evaluation)
    if isinstance(learner, ELMoTask):
        learner.measure(data.training)
    batch_size = choose_batch_size(data, batch_size)
    lm_weight = choose_lm_weight(learner, lm_weight)
    if isinstance(learner, TransformerTask) and learner.base.output is not None:
        learner.base.output.requires_grad_(lm_weight > 0)  # DDP waits for every gradient
    objective = Objective(learner, data, batch_size, lm_weight, seed)
    return objective, choose_settings(learner, data, batch_size, epochs, {"seed": seed, **settings})


def _task_model(name: str | Path, task: Task, seed: int) -> TaskModel:
    lm = load(name, device="cpu")
    if task.kind == "span" and not isinstance(lm.model, BERT):
        raise ValueError(f"answer spans need a BERT, which reads both ways; {name} is not one")
    torch.manual_seed(seed)
    if isinstance(lm.model, ELMo):
        return ELMoTask(lm.model, task)
    return TransformerTask.untrained(lm.model.requires_grad_(), task, lm.tokenizer)
