"""Choosing a reader."""

import os
from pathlib import Path

from fastlm.text.files import read_text
from fastlm.text.tables.conll import looks_like_conll, read_conll, tags_entities
from fastlm.text.tables.delimited import read_delimited
from fastlm.text.tables.json_lines import read_json_lines
from fastlm.text.tables.table import Table

_SUFFIXES = {
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "conll": (".conll", ".conllu", ".iob", ".iob2", ".bio"),
    "lines": (),
}
FORMATS = tuple(_SUFFIXES)
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


def read_table(
    path: str | os.PathLike[str],
    encoding: str = "utf-8",
    *,
    format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    labelled: bool = False,
) -> Table:
    """Reads every row, or raises a ValueError that gives the line and the cause.

    The format follows the file's suffix. A file with another suffix holds one text a line, in the column
    "text", unless it must be `labelled`: then its contents decide.
    """
    path, suffix = os.fspath(path), Path(path).suffix.lower()
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if format not in (None, *FORMATS):
        raise ValueError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in ' "\r\n'):
        raise ValueError(f"--delimiter must be one character such as ';', or 'tab', not {delimiter!r}")
    if suffix in _WORKBOOKS:
        raise ValueError(f"{path}: {suffix} files are not read; export the table as CSV")
    text = read_text(path, encoding)
    if format is None and suffix in _SUFFIXES["tsv"] and tags_entities(text):
        raise ValueError(f"{path} looks like a word and its tag a line; pass --format conll, or --format tsv")
    format = format or next((name for name, known in _SUFFIXES.items() if suffix in known), None)
    format = format or ("csv" if delimiter else _labelled_format(text) if labelled else "lines")
    if format in ("csv", "tsv"):
        table = read_delimited(path, text, delimiter, header, "\t" if format == "tsv" else ",")
    else:
        table = {"jsonl": read_json_lines, "conll": read_conll, "lines": _read_lines}[format](path, text)
    if not (table.rows and table.columns):
        raise ValueError(f"{path} has no rows of data")
    return table


def _labelled_format(text: str) -> str:
    return "jsonl" if text.lstrip().startswith("{") else "conll" if looks_like_conll(text) else "csv"


def _read_lines(path: str, text: str) -> Table:
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return Table(path, ["text"], [[line] for line in lines.values()], list(lines), named=False)
