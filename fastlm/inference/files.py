"""Tasks on whole files: their texts in, .npy and CSV out."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from fastlm.inference.embedding import Layer
from fastlm.inference.results import Classification, Entity
from fastlm.models.checkpoint import replacing
from fastlm.text.files import read_blocks
from fastlm.text.tables import Table, names
from fastlm.text.tables.table import brief, fold

if TYPE_CHECKING:
    from fastlm.inference.language_model import LanguageModel

# Enough for sorting by length to leave little padding, and few enough to hold any model's vectors.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 8192, 1 << 19


def read_lines(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """Each line, stripped, in constant memory. Blank lines count, except at the end of the file."""
    parts: list[str] = []
    blanks = 0
    for block in chain(read_blocks(path, encoding), ["\n"]):
        *ends, rest = block.split("\n")
        for end in ends:
            line, parts = "".join([*parts, end]).strip(), []
            if line:
                yield from chain([""] * blanks, [line])
            blanks = 0 if line else blanks + 1
        parts.append(rest)


def chunks(texts: Iterable[Any]) -> Iterator[list[Any]]:
    texts = iter(texts)
    while True:
        chunk, size = [], 0
        for text in islice(texts, _TEXTS_AT_ONCE):
            chunk.append(text)
            if (size := size + len(text)) >= _CHARACTERS_AT_ONCE:
                break
        if not chunk:
            return
        yield chunk


def words_path(path: Path) -> Path:
    return path.with_suffix(".words.jsonl")


def save_vectors(
    lm: "LanguageModel",
    texts: Iterable[str],
    path: str | os.PathLike[str],
    words: bool = False,
    layer: Layer = None,
) -> tuple[int, int]:
    """Streams a row a text, or a word, to a .npy file, which appears only once whole. Returns its shape.

    With `words`, a file beside it lists each text's words, a line a text.
    """
    if layer is not None and not words:
        raise ValueError("a layer can be chosen only for word vectors (--words)")
    shape = (0, 0)
    with ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(replacing(Path(path))).open("wb"))
        if words:
            index = stack.enter_context(replacing(words_path(Path(path))))
            listing = stack.enter_context(index.open("w", encoding="utf-8"))
        _write_header(file, shape)
        for chunk in chunks(texts):
            if words:
                found = lm.embed_tokens(chunk, layer)
                listing.writelines(json.dumps(text.words, ensure_ascii=False) + "\n" for text in found)
            for vectors in [text.vectors for text in found] if words else [lm.embed(chunk)]:
                file.write(vectors.numpy().tobytes())
                shape = (shape[0] + len(vectors), vectors.shape[1])
        file.seek(0)
        _write_header(file, shape)
    return shape


def _write_header(file: BinaryIO, shape: tuple[int, int]) -> None:
    """numpy pads a header to 128 bytes for any such shape, so the true one can replace the first."""
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})


def table_inputs(
    table: Table, columns: Sequence[str], head: str | None = None, usual: Sequence[str] = ()
) -> list[Any]:
    """Each row's text, pair or words, from `columns`, else from the `usual` ones, else from likely names."""
    found = [table.index(name) for name in columns] or _find_columns(table, head, usual)
    counts = {"sequence": (1, 2), "span": (2,)}.get(head or "", (1,))
    if len(found) not in counts:
        wanted = {
            (1,): "one text column",
            (2,): "a question and a context",
            (1, 2): "one text column, or two",
        }
        raise ValueError(
            f"{table.path}: expected {wanted[counts]} among {table.describe()}; pass --text for each"
        )
    for row, cells in enumerate(table.rows):
        for column in found:
            cell = cells[column]
            parts = cell if head == "token" and isinstance(cell, list) else [cell]
            if not all(isinstance(part, str) for part in parts):
                raise table.error(row, f"column {table.columns[column]!r} holds {brief(cell)}, not text")
    return [row[found[0]] if len(found) == 1 else [row[column] for column in found] for row in table.rows]


def _find_columns(table: Table, head: str | None, usual: Sequence[str]) -> list[int]:
    folded = [fold(name) for name in table.columns]
    if usual and all(fold(name) in folded for name in usual):
        return [table.index(name) for name in usual]

    def named(pattern: Any) -> list[int]:
        return [column for column, name in enumerate(folded) if pattern.fullmatch(name)]

    if head == "span":
        return named(names.QUESTION) + named(names.CONTEXT)
    found = [0] if len(folded) == 1 else (head == "token" and named(names.WORDS)) or named(names.TEXT)
    # Two likely names are a pair only where the model is known to take one, or the names say so.
    is_pair = {name[-1] for name in map(folded.__getitem__, found)} in ({"1", "2"}, {"a", "b"})
    is_pair |= {folded[column] for column in found} in ({"premise", "hypothesis"}, {"query", "passage"})
    return found if len(found) == (len(usual) or 1 + is_pair) else []


def records(result: Any) -> list[dict[str, Any]]:
    """One of `predict`'s results as rows of a table: one, or one an entity."""
    if isinstance(result, list):
        return [asdict(entity) for entity in result]
    return [
        {"label": result.label, "score": result.score}
        if isinstance(result, Classification)
        else asdict(result)
    ]


def labelled_table(table: Table, results: Sequence[Any]) -> tuple[list[str], Iterator[list[Any]]]:
    """A header and rows: the table's own cells, then the prediction's. A row without entities stays."""
    fields = next((list(found[0]) for found in map(records, results) if found), list(Entity.__annotations__))

    def rows() -> Iterator[list[Any]]:
        for cells, result in zip(table.rows, results, strict=True):
            given = [
                cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for cell in cells
            ]
            for record in records(result) or [dict.fromkeys(fields, "")]:
                yield [*given, *(float(f"{x:.6g}") if isinstance(x, float) else x for x in record.values())]

    return [*table.columns, *(f"predicted_{name}" for name in fields)], rows()
