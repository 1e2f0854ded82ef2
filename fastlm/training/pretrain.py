"""From text to a saved model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastlm.models.checkpoint import read_companions
from fastlm.text.corpus import Corpus
from fastlm.text.source import Source
from fastlm.training.loop import Job, Result, Run
from fastlm.training.objectives import OBJECTIVES, Objective
from fastlm.training.recipes import Recipe, choose
from fastlm.training.workspace import building


@dataclass(frozen=True)
class Report(Result):
    held_out: list[str] = field(repr=False)
    is_main: bool = field(repr=False)  # False in all of torchrun's processes but the first


def train(
    kind: str,
    files: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    encoding: str = "utf-8",
    **options: Any,
) -> Report:
    """Trains an "elmo", "gpt" or "bert" on text files and saves it in `out`.

    `options` are a `size` or a model to `start` from, `resume`, `overwrite` and any field of `Recipe`.
    """
    files = [files] if isinstance(files, str | Path) else files
    return _pretrain(kind, Source.of_files(files, encoding), out, **options)


def train_on_texts(kind: str, texts: Sequence[str], out: str | Path, **options: Any) -> Report:
    """`train`, with strings in place of files."""
    return _pretrain(kind, Source.of_texts(texts), out, **options)


def _pretrain(
    kind: str,
    source: Source,
    out: str | Path,
    *,
    size: str | None = None,
    start: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    recipe = choose(kind, size, start is not None, options)
    identity = {"kind": kind, "size": size or "tiny", "start": start, "text": source.fingerprint}
    with Run(out, recipe, identity, resume=resume, overwrite=overwrite, title=kind) as run:
        if (parts := run.team.size * recipe.micro_batches(run.team.size)) > recipe.batch_size:
            raise ValueError(f"--batch-size {recipe.batch_size} is too few rows for {parts} micro-batches")
        result = run.result or run.fit(_job(OBJECTIVES[kind], source, recipe, start, run))
    return Report(**vars(result), held_out=source.held_out, is_main=run.is_main)


def _job(kind: type[Objective], source: Source, recipe: Recipe, start: str | Path | None, run: Run) -> Job:
    """Tokenises the text, unless the run that is being resumed has done so."""
    model = None if start is None else kind.model_class.from_pretrained(start, **recipe.model)
    folder = run.scratch / "corpus"

    def tokenizer_files() -> dict[str, bytes]:
        if folder.exists():
            return read_companions(folder)
        return kind.tokenizer_files(source, recipe, model)

    def tokenise() -> None:
        if not folder.exists():
            with building(folder) as scratch:
                for name, content in files.items():
                    (scratch / name).parent.mkdir(exist_ok=True)
                    (scratch / name).write_bytes(content)
                objective.write(source.kept(), scratch / "training")
                objective.write(([text] for text in source.held_out), scratch / "held-out")

    with run.console.status("tokenising"):
        files = run.team.once(tokenizer_files)
        objective = kind(recipe, files, model)
        run.team.once(tokenise)
    corpus, held_out = Corpus.open(folder / "training"), Corpus.open(folder / "held-out")
    job = objective.job(corpus, held_out)
    counts = f"{len(corpus.tokens):,} tokens of text and {len(held_out.tokens):,} held out"
    run.console.print(f"{counts}, from a vocabulary of {objective.vocab_size:,}")
    return job
