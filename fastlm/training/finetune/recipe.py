"""The settings that a run takes where the user gives none."""

import math
from typing import Any

from fastlm.inference.finetuned.model import TaskModel
from fastlm.inference.finetuned.transformer import TransformerTask
from fastlm.models.gpt import GPT
from fastlm.training.finetune.data import Data
from fastlm.training.loop import Settings

_PAPERS: dict[str, Any] = {"decay": "linear", "final_rate": 0.0, "weight_decay": 0.01, "betas": (0.9, 0.999)}
_SMALL_DATA = 2000  # items
_FEWEST_STEPS, _MOST_EPOCHS = 200, 25  # three epochs of a small file are too few steps to train a new head
_TOKENS_AT_ONCE = 4096  # BERT-base keeps about 2.5 GB of activations for these
_HIGHEST_RATE = 2e-3
_GPT_LM_WEIGHT = 0.5


def choose_batch_size(data: Data, given: int | None) -> int:
    if given is not None and given < 1:
        raise ValueError(f"--batch-size must be at least 1, not {given}")
    return given or (16 if len(data.training) < _SMALL_DATA else 32)


def choose_lm_weight(model: TaskModel, given: float | None) -> float:
    able = isinstance(model.base, GPT) and model.base.config.lm_head
    if given and not able:
        raise ValueError("--lm-weight is for GPT, which alone keeps its language-model loss")
    if given is not None and not 0 <= given < math.inf:
        raise ValueError(f"--lm-weight must be 0 or more, not {given}")
    return _GPT_LM_WEIGHT * able if given is None else given


def choose_settings(
    model: TaskModel, data: Data, batch_size: int, epochs: float | None, given: dict[str, Any]
) -> Settings:
    given = {name: value for name, value in given.items() if value is not None}
    if epochs is not None and ("steps" in given or not 0 < epochs < math.inf):
        raise ValueError("give a positive number of --epochs or of --steps, not both")
    usual_epochs, rate, epoch = 10, _HIGHEST_RATE, data.steps_an_epoch(batch_size)
    if isinstance(model, TransformerTask):
        # 4e-5 for BERT-base, 1.1e-4 for MiniLM: narrow models need and bear higher rates.
        base_rate = 6.25e-5 if isinstance(model.base, GPT) else 4e-5
        usual_epochs, rate = 3, min(rate, base_rate * (768 / model.base.config.width) ** 1.5)
    usual_steps = max(usual_epochs * epoch, min(_FEWEST_STEPS, _MOST_EPOCHS * epoch))
    steps = given.get("steps", usual_steps if epochs is None else math.ceil(epochs * epoch))
    tokens = sum(item.tokens for item in data.training) / epoch
    usual: dict[str, Any] = {
        "steps": steps,
        "learning_rate": rate,
        "warmup_steps": steps // 10,
        "accumulate": max(1, min(batch_size, math.ceil(tokens / _TOKENS_AT_ONCE))),
        "eval_every": max(epoch, math.ceil(steps / 5)),
    }
    return Settings(**_PAPERS | usual | given)
