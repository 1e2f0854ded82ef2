"""`fastlm train` and `fastlm demo`."""

import sys
import tempfile
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from fastlm.training import Report


class Kind(str, Enum):
    elmo = "elmo"
    gpt = "gpt"
    bert = "bert"


def _count(description: str, least: int = 1) -> Any:
    return Option(min=least, metavar="N", help=description)


Steps = Annotated[int | None, _count("Training steps; each size has its own default.")]
Seed = Annotated[int, _count("Fixes the first weights, the batches and dropout.", least=0)]
_SIZES = (
    "tiny (the default) or mini for a laptop. ELMo: small, medium, original. BERT: base, large. "
    "GPT: char-small, char-large, original, base, medium, large, xl."
)
_TOKENIZERS = "bpe (GPT), wordpiece (BERT), words (ELMo), characters, or a model to take it from."


def train(
    model: Annotated[Kind, Argument(case_sensitive=False)],
    files: Annotated[list[Path], Argument(help="Plain text. A blank line ends a document.")],
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    size: Annotated[str | None, Option(help=_SIZES)] = None,
    start: Annotated[str | None, Option("--from", help="A folder or Hub model to go on training.")] = None,
    tokenizer: Annotated[str | None, Option(help=_TOKENIZERS)] = None,
    vocab_size: Annotated[int | None, _count("Tokens in a new tokenizer.")] = None,
    steps: Steps = None,
    batch_size: Annotated[int | None, _count("Rows a step, over all processes.")] = None,
    length: Annotated[int | None, _count("Tokens a row.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak rate.")] = None,
    warmup_steps: Annotated[int | None, _count("Steps until the peak rate.", least=0)] = None,
    weight_decay: Annotated[float | None, Option(help="AdamW's decay of matrices.")] = None,
    max_grad_norm: Annotated[float | None, Option(help="The clipping limit.")] = None,
    dropout: Annotated[float | None, Option(min=0, max=1, help="The dropout rate.")] = None,
    accumulate: Annotated[int | None, _count("Run each step's rows in N pieces, to save memory.")] = None,
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N; a GPU if there is one.")] = None,
    fsdp: Annotated[bool, Option("--fsdp", help="Under torchrun, shard the model.")] = False,
    cuda_graph: Annotated[bool, Option("--cuda-graph", help="Replay GPT from a CUDA graph.")] = False,
    eval_every: Annotated[int | None, _count("Steps between evaluations; else five a run.")] = None,
    save_every: Annotated[int | None, _count("Steps between checkpoints; else five minutes.")] = None,
    seed: Seed = 0,
    encoding: Annotated[str, Option(help="The files' encoding.")] = "utf-8",
    resume: Annotated[bool, Option("--resume", help="Go on with the run in the folder.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model already in the folder.")] = False,
) -> None:
    """Pretrain an ELMo, GPT or BERT on your text and save it."""
    options = {name: value for name, value in locals().items() if name not in ("model", "dropout")}
    from fastlm import training

    report = training.train(model.value, **options, model=None if dropout is None else {"dropout": dropout})
    if report.is_main:
        _show(model, report)
        print(f"saved in {report.folder}")


def demo(steps: Steps = None, seed: Seed = 0) -> None:
    """Train all three models on Python's reference manual."""
    from pydoc_data.topics import topics

    from fastlm.training import SIZES, train_on_texts

    texts = list(dict.fromkeys(topics.values()))
    for kind in Kind:
        count = steps or SIZES[kind.value]["tiny"].steps
        with tempfile.TemporaryDirectory() as folder:
            _show(kind, train_on_texts(kind.value, texts, folder, steps=count, eval_every=count, seed=seed))


def _show(kind: Kind, report: "Report") -> None:
    from fastlm.cli.samples import sample

    before, after, speed = report.before, report.after, f"{report.tokens_per_second:,.0f} tokens/s"
    print(f"{kind.value}: {report.parameters:,} parameters, {report.backend}, {speed}")
    losses = f"{before['loss']:.3f} -> {after['loss']:.3f}"
    print(f"  held-out loss {losses} (a unigram model's is {after['unigram_loss']:.3f})")
    if (name := "next_sentence_accuracy") in after:
        print(f"  next-sentence accuracy {before[name]:.1%} -> {after[name]:.1%} (chance is 50%)")
    if report.skipped_steps:
        print(f"  {report.skipped_steps:,} steps were skipped because their gradients were not finite")
    encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack the text's letters
    for line in sample(kind.value, report.folder, report.held_out):
        print(f"  {line}".encode(encoding, "backslashreplace").decode(encoding), flush=True)
