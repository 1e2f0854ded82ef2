"""The commands that use a pretrained model."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastlm

if TYPE_CHECKING:
    from fastlm.inference import LanguageModel
    from fastlm.text.tables import Table

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json")

Model = Annotated[str, Argument(help="A Hub name or a folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... By default the GPU, if there is one.")]
Dtype = Annotated[str, Option(help="float32, bfloat16, float16 or int8.")]
Encoding = Annotated[str, Option(help="The file's encoding.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output file.")]
Columns = Annotated[list[str] | None, Option("--text", help="A table's text column, by name or number.")]
Format = Annotated[str | None, Option(help="csv, tsv, jsonl, conll or lines; by default the file's suffix.")]
Delimiter = Annotated[str | None, Option(help="What separates a table's cells.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a table names its columns.")]


def embed(
    model: Model,
    file: Annotated[Path, Argument(help="One text a line, or a table.")],
    out: Annotated[Path, Option(help="The .npy file to write: float32, a row a text.")],
    words: Annotated[bool, Option("--words", help="A row a word; OUT.words.jsonl lists them.")] = False,
    layer: Annotated[str | None, Option(help="With --words: a layer, or weights such as 0,0.5,0.5.")] = None,
    columns: Columns = None,
    format: Format = None,
    delimiter: Delimiter = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Write a vector for each text, or each word, of a file."""
    from fastlm.inference import files

    for path in [out, files.words_path(out)] if words else [out]:
        _check_output(path, file, overwrite)
    layers = _layers(layer)
    texts: Iterable[str]
    if format != "lines" and (format or columns or delimiter or file.suffix.lower() in _TABLE_SUFFIXES):
        table = _table(file, encoding, format, delimiter, header)
        texts = files.table_inputs(table, columns or ())
        _note_blanks(table, texts)
    else:
        file.stat()  # a mistyped name is refused before the model loads
        texts = files.read_lines(file, encoding)
    lm = _start(model, device, dtype)
    with _counting_cuts():
        rows, width = files.save_vectors(lm, _with_progress(texts), out, words, layers)
    print(f"saved {rows:,} vectors of width {width} in {out}")


def generate(
    model: Model,
    prompts: Annotated[
        list[str] | None, Argument(help="One is streamed; several give a JSON string each.")
    ] = None,
    file: Annotated[Path | None, Option(help="One prompt a line.")] = None,
    max_new_tokens: Annotated[int, Option(min=0)] = 50,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Draw from this many tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens with this total chance.")] = 1.0,
    seed: Annotated[int | None, Option(help="Fixes the draws.")] = None,
    cuda_graph: Annotated[bool, Option("--cuda-graph", help="Replay each step from a CUDA graph.")] = False,
    encoding: Encoding = "utf-8",
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Continue prompts with a GPT."""
    from fastlm.inference.files import read_lines

    _check_source(prompts, file)
    listed, lm = prompts or list(read_lines(str(file), encoding)), _start(model, device, dtype)
    options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "seed": seed, "cuda_graph": cuda_graph}
    if file or len(listed) > 1:
        for text in lm.generate(listed, max_new_tokens, temperature, **options):
            print(json.dumps(text, ensure_ascii=False))
        return
    for piece in lm.stream(listed[0], max_new_tokens, temperature, **options):
        print(piece, end="", flush=True)
    print()


def fill(
    model: Model,
    text: Annotated[str, Argument(help="With one [MASK] or more.")],
    top_k: Annotated[int, Option(min=1, help="Candidates for each mask.")] = 5,
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Rank a BERT's candidates for each [MASK]."""
    for number, candidates in enumerate(_start(model, device, dtype).fill(text, top_k), 1):
        for candidate in candidates:
            print(number, candidate.text, f"{candidate.score:.4f}", sep="\t")


def correct(
    model: Model,
    text: Annotated[str | None, Argument()] = None,
    file: Annotated[Path | None, Option(help="Plain text; the file is left as it is.")] = None,
    margin: Annotated[float, Option(help="Higher makes fewer and surer edits; try -2 to 4.")] = 0.0,
    encoding: Encoding = "utf-8",
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Replace words that a BERT finds unlikely. The edits go to standard error."""
    from fastlm.text.files import read_text

    _check_source(None if text is None else [text], file)
    text = read_text(str(file), encoding) if text is None else text
    result, line, done = _start(model, device, dtype).correct(text, margin), 1, 0
    for edit in result.edits:
        line, done = line + text.count("\n", done, edit.start), edit.start
        print(f"line {line}: {edit.word} -> {edit.replacement}", file=sys.stderr)
    print(result.text.removesuffix("\n"))


def predict(
    model: Model,
    texts: Annotated[list[str] | None, Argument()] = None,
    pair: Annotated[list[str] | None, Option(help="The second text or context: one, or one a text.")] = None,
    file: Annotated[Path | None, Option(help="One text a line, or a table. The result is CSV.")] = None,
    out: Annotated[Path | None, Option(help="The CSV file to write, instead of standard output.")] = None,
    columns: Columns = None,
    format: Format = None,
    delimiter: Delimiter = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Label texts, find entities or answer questions with a model's task head."""
    from fastlm.inference import files
    from fastlm.models.checkpoint import replacing
    from fastlm.text.tables import write_csv

    _check_source(texts, file)
    if (file and pair) or (texts and columns):
        raise ValueError("--pair goes with texts as arguments, and --text names a column of --file")
    if out:
        _check_output(out, file, overwrite)
    table = _table(file, encoding, format, delimiter, header) if file else _table_of(texts or [], pair or [])
    lm = _start(model, device, dtype)
    if pair and lm.head() == "token":
        raise ValueError("this model tags the words of one text, so it takes no --pair")
    inputs = lm.inputs_of(table, columns or ()) if file else [row if pair else row[0] for row in table.rows]
    _note_blanks(table, inputs)
    with _counting_cuts():
        results = [result for chunk in files.chunks(_with_progress(inputs)) for result in lm.predict(chunk)]
    if out:
        with replacing(out) as scratch:
            write_csv(scratch, *files.labelled_table(table, results))
        print(f"saved {len(results):,} predictions in {out}")
    elif file:
        write_csv(sys.stdout, *files.labelled_table(table, results))
    else:
        for number, record in ((n, x) for n, result in enumerate(results, 1) for x in files.records(result)):
            print(number, *map(_cell, record.values()), sep="\t")


def perplexity(
    model: Model,
    file: Annotated[Path, Argument(help="Plain text.")],
    window: Annotated[int | None, Option(help="Tokens read at once; by default the model's limit.")] = None,
    stride: Annotated[int | None, Option(help="Tokens between windows; by default a whole window.")] = None,
    encoding: Encoding = "utf-8",
    device: Device = None,
    dtype: Dtype = "float32",
) -> None:
    """Measure how well a GPT, or an ELMo that you trained, predicts a text."""
    from fastlm.text.files import read_text

    text = read_text(file, encoding)
    print(f"{_start(model, device, dtype).perplexity(text, window, stride):.4f}")


def warm_up(
    model: Model,
    file: Annotated[Path, Argument(help="Ordinary sentences, one a line. The first hundred are read.")],
    out: Annotated[Path, Option(help="A new folder for the model.")],
    encoding: Encoding = "utf-8",
) -> None:
    """Save an ELMo with a fixed start state, reached by reading some text."""
    from fastlm.inference.files import read_lines
    from fastlm.inference.words import split_words

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists; choose another --out")
    sentences = split_words(list(islice(filter(None, read_lines(file, encoding)), 100)))
    elmo = fastlm.ELMo.from_pretrained(model)
    elmo.warm_up([words.strings()[:200] for words in sentences])
    elmo.save_pretrained(out)
    print(f"saved in {out}")


COMMANDS = (embed, generate, fill, correct, predict, perplexity, warm_up)


def _start(model: str, device: str | None, dtype: str) -> "LanguageModel":
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result may hold any character, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    return fastlm.load(model, device, dtype)


def _cell(value: object) -> str:
    """An answer may hold a tab or a line's end, which would break its row."""
    return f"{value:.4f}" if isinstance(value, float) else " ".join(str(value).split())


def _check_source(texts: Sequence[str] | None, file: Path | None) -> None:
    if bool(texts) == bool(file):
        raise ValueError("give either the text or --file")
    for text in texts or ():
        if os.path.splitext(text)[1] and os.path.isfile(text):
            raise ValueError(f"{text} is a file; to read it, write --file {text}")


def _check_output(out: Path, source: Path | None, overwrite: bool) -> None:
    if out.exists() and not out.is_file():
        raise ValueError(f"{out} is not an ordinary file; choose another --out")
    if out.exists() and source and out.samefile(source):
        raise ValueError(f"{out} is the input; choose another --out")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; choose another --out, or pass --overwrite")


def _layers(text: str | None) -> int | list[float] | None:
    try:
        return None if text is None else [*map(float, text.split(","))] if "," in text else int(text)
    except ValueError:
        raise ValueError(f"--layer takes a number, or weights with commas between, not {text!r}") from None


def _table(
    file: Path, encoding: str, format: str | None, delimiter: str | None, header: bool | None
) -> "Table":
    from fastlm.text.tables import read_table

    table = read_table(file, encoding, format=format, delimiter=delimiter, header=header)
    for note in table.notes:
        print(note, file=sys.stderr)
    return table


def _note_blanks(table: "Table", inputs: Sequence[Any]) -> None:
    if blank := [line for line, text in zip(table.lines, inputs, strict=True) if not "".join(text).strip()]:
        print(f"fastlm: rows without text: {len(blank):,}, the first on line {blank[0]}", file=sys.stderr)


def _table_of(texts: list[str], pairs: list[str]) -> "Table":
    from fastlm.text.tables import Table

    if len(pairs) not in (0, 1, len(texts)) and len(texts) != 1:
        raise ValueError(f"give --pair once, or once for each of the {len(texts)} texts")
    count = max(len(texts), len(pairs))
    columns = [column * (count // len(column)) for column in (texts, pairs) if column]
    return Table("", ["text", "pair"][: len(columns)], [*zip(*columns, strict=True)], range(1, count + 1))


def _with_progress(texts: Any) -> Iterator[Any]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = ("texts read", MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(texts)


@contextmanager
def _counting_cuts() -> Iterator[None]:
    """Reports the texts that were cut as one line at the end."""
    from fastlm.inference import TruncationWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TruncationWarning)
        yield
    messages = [warning.message for warning in caught]
    cuts = [message for message in messages if isinstance(message, TruncationWarning)]
    total = [TruncationWarning(sum(cut.count for cut in cuts), cuts[0].limit)] if cuts else []
    for message in [*(message for message in messages if message not in cuts), *total]:
        print(f"fastlm: {message}", file=sys.stderr)
