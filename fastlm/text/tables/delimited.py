"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from fastlm.text.tables.header import TITLE_ROWS, is_header, named_header
from fastlm.text.tables.table import Table, brief, numbered

Record = tuple[int, list[str]]  # the first line's number, and the cells

_DELIMITERS = ",\t;|"
_DECLARATION = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's
_SAMPLE = 1000


def read_delimited(path: str, text: str, delimiter: str | None, header: bool | None, usual: str) -> Table:
    """`usual` is the delimiter that the file's name suggests."""
    if declared := _DECLARATION.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = delimiter or _find_delimiter(path, text, usual)
    records = _tab_records(path, text) if delimiter == "\t" else list(_records(path, text, delimiter))
    if not records:
        raise ValueError(f"{path} has no rows")
    top = _find_header(path, records, header)
    names = [] if top is None else records[top][1]
    notes = [f"{path}, line {line}: skipped the title {brief(row[0])}" for line, row in records[: top or 0]]
    body = records if top is None else records[top + 1 :]
    notes += [f"{path}, line {line}: skipped a repeated header" for line, row in body if row == names]
    body = [record for record in body if record[1] != names]
    width = _extent(names) or _usual_width([row for _, row in body])
    for line, row in body:
        if not _extent(row) <= width <= len(row):
            raise ValueError(
                f"{path}, line {line}: {len(row)} cells where the table has {width} columns; quote text "
                f"that holds {delimiter!r}, or pass --delimiter, or --format lines for one text a line"
            )
    columns = [name or number for name, number in zip(names or [""] * width, numbered(width), strict=False)]
    rows = [row[:width] for _, row in body]
    return Table(path, columns, rows, [line for line, _ in body], top is not None, notes)


def _records(path: str, text: str, delimiter: str, quotes: bool = True) -> Iterator[Record]:
    """The rows that hold anything."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: a cell opens with a quotation mark but does not end with one ({error}); "
            "enclose the whole cell in quotation marks and double those inside it"
        ) from None


def _tab_records(path: str, text: str) -> list[Record]:
    """Spreadsheets quote a TSV's cells. In other TSVs a quotation mark is just a character."""
    with suppress(ValueError):
        records = list(_records(path, text, "\t"))
        spanning = [cell for _, row in records for cell in row if "\n" in cell]
        if not spanning or ("\t" in text and not any("\t" in cell for cell in spanning)):
            return records
    return list(_records(path, text, "\t", quotes=False))


def _find_delimiter(path: str, text: str, usual: str) -> str:
    """The one that cuts most rows into the same number of cells, or that sets usual column names apart."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with suppress(ValueError):
            for _, row in islice(_records(path, text, delimiter, quotes=delimiter != "\t"), _SAMPLE):
                rows.append(row)
        top = named_header(rows)
        if top == 0 and len(rows[0]) == 1 and named_header(rows[1:]) is None:
            return usual
        widths = Counter(len(row) for row in rows if len(row) > 1)
        named = top is not None and len(rows[top]) > 1
        if widths and (named or 2 * max(widths.values()) > len(rows)):
            scores[delimiter] = (named, max(widths.values()))
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best:  # text hardly ever holds one
        return "\t"
    if not best or (usual == "\t" and not scores[best[0]][0] and "\t" in text):
        return usual
    if len(best) > 1:
        raise ValueError(f"{path}: {best[0]!r} and {best[1]!r} both split it evenly; pass --delimiter")
    return best[0]


def _find_header(path: str, records: Sequence[Record], header: bool | None) -> int | None:
    """The header's place among the records. Those above it are a title."""
    rows = [row for _, row in records[:_SAMPLE]]
    if header is False:
        return None
    if (top := named_header(rows)) is not None:
        return top
    width = _usual_width(rows)
    full = (
        i for i, row in enumerate(rows[:TITLE_ROWS]) if len(row) >= width and _extent(row) >= min(2, width)
    )
    top = next(full, 0)
    verdict = header or is_header(rows[top], rows[top + 1 :])
    if verdict is None:
        raise ValueError(
            f"{path}, line {records[top][0]}: cannot tell whether {brief(rows[top])} names the columns; "
            "pass --header or --no-header"
        )
    return top if verdict else None


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    """The commonest number of cells, less those at the end that are always empty."""
    width = Counter(map(len, rows)).most_common(1)[0][0]
    return max(_extent(row) for row in rows if len(row) == width)


def _extent(row: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)
