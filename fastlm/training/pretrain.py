"""From text to a saved model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from fastlm.ops.backends import describe
from fastlm.text.files import read_text
from fastlm.text.splitting import hold_out
from fastlm.training.folder import claim, staged
from fastlm.training.memory_loop import evaluate, fit
from fastlm.training.objectives import OBJECTIVES
from fastlm.training.recipes import RECIPES, Recipe

_FEWEST_TOKENS = 10
_HELD_OUT_BATCHES = 16


@dataclass(frozen=True)
class Report:
    folder: Path
    parameters: int
    backend: str
    tokens_per_second: float
    loss_before: float  # held-out, in nats a prediction
    loss_after: float
    held_out: list[str] = field(repr=False)


def train(
    kind: str,
    files: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    encoding: str = "utf-8",
    **options: Any,
) -> Report:
    """Trains an "elmo", "gpt" or "bert" on text files and saves it. `options` go to `train_on_texts`."""
    files = [files] if isinstance(files, str | Path) else files
    return train_on_texts(kind, [read_text(file, encoding) for file in files], out, **options)


def train_on_texts(
    kind: str,
    texts: Sequence[str],
    out: str | Path,
    *,
    steps: int | None = None,
    seed: int = 0,
    recipe: Recipe | None = None,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Report:
    """Trains a tokenizer and a new model, measures it on the texts' held-out ends and saves it in `out`."""
    if kind not in RECIPES:
        raise ValueError(f"cannot train {kind!r}; choose from {', '.join(RECIPES)}")
    if isinstance(texts, str):
        raise TypeError("texts must be a list of strings")
    if not 0 <= seed < 2**64:
        raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
    recipe, folder = recipe or RECIPES[kind], Path(out).expanduser()
    recipe = recipe if steps is None else replace(recipe, steps=steps)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    claim(folder, overwrite)

    torch.manual_seed(seed)
    kept, held = hold_out(texts)
    objective = OBJECTIVES[kind](kept, recipe)
    corpus, held_out = objective.corpus(kept), objective.corpus(held)
    if (fewest := min(len(corpus.tokens), len(held_out.tokens))) < _FEWEST_TOKENS:
        raise ValueError(
            f"too little text: training and the held-out last tenth need {_FEWEST_TOKENS} tokens each, and "
            f"one has {fewest}"
        )
    model, stream = objective.model.to(device), objective.steps(corpus, seed)
    before = evaluate(model, objective.steps(held_out, 0), _HELD_OUT_BATCHES)

    backend = f"{' and '.join(sorted(set(describe(device).values())))} backend on {device}"
    console = Console(stderr=True, quiet=not progress, highlight=False, markup=False)
    console.print(f"{kind}: {len(corpus.tokens):,} tokens of text, {backend}")
    speed = fit(model, stream, recipe, console, kind)
    after = evaluate(model, objective.steps(held_out, 0), _HELD_OUT_BATCHES)
    if not math.isfinite(after):
        raise ValueError(
            f"training diverged (held-out loss {after}), so nothing was saved; lower the learning rate"
        )

    objective.finish(corpus)
    with staged(folder, overwrite) as stage:
        model.save_pretrained(stage)
    return Report(folder, sum(x.numel() for x in model.parameters()), backend, speed, before, after, held)
