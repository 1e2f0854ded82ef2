"""`fastlm train` and `fastlm demo`."""

import tempfile
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from fastlm.training import Report


class Kind(str, Enum):
    elmo = "elmo"
    gpt = "gpt"
    bert = "bert"


Steps = Annotated[int | None, Option(min=1, help="Training steps; each model has its own default.")]
Seed = Annotated[int, Option(min=0, help="Fixes the first weights, the batches and dropout.")]


def train(
    model: Annotated[Kind, Argument(case_sensitive=False)],
    files: Annotated[list[Path], Argument(help="Plain text. A blank line ends a document.")],
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    steps: Steps = None,
    seed: Seed = 0,
    encoding: Annotated[str, Option(help="The files' encoding.")] = "utf-8",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model already in the folder.")] = False,
) -> None:
    """Train a small ELMo, GPT or BERT on your text and save it."""
    from fastlm import training

    report = training.train(
        model.value, files, out, encoding=encoding, steps=steps, seed=seed, overwrite=overwrite
    )
    _show(model, report)
    print(f"saved in {report.folder}")


def demo(steps: Steps = None, seed: Seed = 0) -> None:
    """Train all three models on Python's reference manual."""
    from pydoc_data.topics import topics

    from fastlm.training import train_on_texts

    for kind in Kind:
        with tempfile.TemporaryDirectory() as folder:
            _show(kind, train_on_texts(kind.value, list(topics.values()), folder, steps=steps, seed=seed))


def _show(kind: Kind, report: "Report") -> None:
    speed = f"{report.tokens_per_second:,.0f} tokens/s"
    print(f"{kind.value}: {report.parameters:,} parameters, {report.backend}, {speed}")
    print(f"  held-out loss {report.loss_before:.3f} -> {report.loss_after:.3f}", flush=True)
