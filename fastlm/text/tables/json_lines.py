"""JSON Lines: an object, or a string, on each line."""

import json
from typing import Any

from fastlm.text.tables.table import Table, fold


def read_json_lines(path: str, text: str) -> Table:
    if text.lstrip().startswith("["):
        raise ValueError(f"{path} holds a JSON array; write one object a line, as `jq -c '.[]'` does")
    names: dict[str, str] = {}
    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = _record(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at character {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise ValueError(f"{path}, line {number}: expected one JSON object a line ({cause})") from None
        for name in record:
            names.setdefault(fold(name), name)
        records.append({fold(name): _as_typed(value) for name, value in record.items()})
        lines.append(number)
    return Table(path, list(names.values()), [[row.get(key, "") for key in names] for row in records], lines)


def _record(line: str) -> dict[str, Any]:
    value = json.loads(line, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_unique)
    if "\\ud" in line.lower():
        json.dumps(value, ensure_ascii=False).encode()  # refuses half a surrogate pair
    if not isinstance(value, dict | str):
        raise ValueError("this is an array or a constant")
    return value if isinstance(value, dict) else {"text": value}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len({fold(name) for name, _ in pairs}) < len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)


def _as_typed(value: Any) -> Any:
    """Spaces are kept, because answers are given as offsets into the text."""
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, dict):
        return {fold(name): _as_typed(item) for name, item in value.items()}
    return json.dumps(value) if isinstance(value, bool) else value or ""
