"""`fastlm finetune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastlm.cli.inference import Delimiter, Device, Encoding, Format, Header, Model
from fastlm.cli.training import Seed, _count

_TASKS = "classification, pairs, similarity, regression, choice, tagging or span; by default inferred."


def finetune(
    model: Model,
    file: Annotated[Path, Argument(help="Labelled examples: CSV, TSV, JSON Lines or CoNLL.")],
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    eval: Annotated[Path | None, Option(help="Examples to score; else a tenth is held out.")] = None,
    task: Annotated[str | None, Option(help=_TASKS)] = None,
    text: Annotated[
        list[str] | None, Option(help="A text column's name or number; twice for a pair.")
    ] = None,
    label: Annotated[str | None, Option(help="The column to predict.")] = None,
    choice: Annotated[list[str] | None, Option(help="A column of choices; once for each.")] = None,
    format: Format = None,
    delimiter: Delimiter = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    epochs: Annotated[float | None, Option(help="Passes over the file: 3, or more if it is small.")] = None,
    steps: Annotated[int | None, _count("Training steps, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, _count("Examples a step, over all processes.")] = None,
    max_length: Annotated[int | None, _count("Tokens a row; by default the model's limit.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate; by default from the width.")] = None,
    warmup_steps: Annotated[int | None, _count("Steps until the peak rate; else a tenth.", least=0)] = None,
    weight_decay: Annotated[float | None, Option(help="AdamW's decay of matrices; 0.01.")] = None,
    lm_weight: Annotated[float | None, Option(help="Weight of GPT's language-model loss; 0.5.")] = None,
    accumulate: Annotated[int | None, _count("Run each step in N pieces, to save memory.")] = None,
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    device: Device = None,
    fsdp: Annotated[bool, Option("--fsdp", help="Under torchrun, shard the model.")] = False,
    eval_every: Annotated[int | None, _count("Steps between evaluations; else an epoch or more.")] = None,
    save_every: Annotated[int | None, _count("Steps between checkpoints; else five minutes.")] = None,
    seed: Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in the folder.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model already in the folder.")] = False,
) -> None:
    """Teach a pretrained ELMo, GPT or BERT your task, and save it for `predict`."""
    options = dict(locals())
    from fastlm.training.finetune import finetune

    report = finetune(**options)
    if not report.is_main:
        return
    scores = (f"{name} {'undefined' if x is None else f'{x:.4f}'}" for name, x in report.after.items())
    print(f"{report.task.kind}: held-out {', '.join(scores)}")
    print(f"  {report.seconds:,.1f} s in training steps, {report.tokens_per_second:,.0f} tokens/s")
    if report.skipped_steps:
        print(f"  {report.skipped_steps:,} steps were skipped because their gradients were not finite")
    print(f"saved in {report.folder}")
