"""Tunes the launch tables' rows for this GPU, and rewrites them in kernels/. One pytest case is one entry.

Each of an entry's numbers is moved a step up and down in turn. A change is kept if it launches, gives the
same results, is clearly faster and spills in no loop.
With `--tiny` only each entry's last number moves, and no file is written.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest
import torch
from triton.errors import TritonError
from triton.runtime import JITFunction

import fastlm
from benchmarks.harness import HALF, OURS, check_agreement, forward_and_backward
from benchmarks.machine import DEVICE, Run, clock, synchronised
from fastlm.kernels import attention_settings, recurrent_settings, recurrent_stepped
from fastlm.kernels.launch import chip_of, table_row
from tests.kernels.offline import registers_and_spills

_CLEARLY_FASTER = 0.97
_TOLERANCE = 2e-2
_LIMITS = {
    "queries": (16, 128),
    "keys": (16, 128),
    "depth_bytes": (64, 1024),
    "warps": (4, 8),
    "stages": (1, 5),
}


class Entry(NamedTuple):
    module: ModuleType
    table: str
    path: tuple[int | str, ...]  # within the GPU's row: keys of dicts and fields of named tuples
    fields: tuple[str, ...]  # those that may change
    workloads: Callable[[bool], list[Run]]  # from whether to be tiny


def _attention(width: int, kernel: str, tiny: bool) -> list[Run]:
    """Dense causal attention; then with every option, which takes the most registers and shared memory."""
    short = attention_settings.settings_for(chip_of(torch.empty(0, device=DEVICE)), HALF, width).short
    batch, length = (256, short.keys) if kernel == "short" else (8, 2048)
    batch, heads, length = (1, 1, 8) if tiny else (batch, 1024 // width, length)
    *qkv, grad = (torch.randn(batch, heads, length, width, dtype=HALF, device=DEVICE) for _ in range(4))
    qkv = [x.requires_grad_() for x in qkv]
    mask = torch.arange(length, device=DEVICE) < torch.randint(length // 2, length, (batch, 1), device=DEVICE)
    forwards = [
        functools.partial(fastlm.attention, *qkv, causal=kernel != "short", **options)
        for options in ({}, {"key_mask": mask, "dropout": 0.1})
    ]
    return [x if kernel == "forward" else forward_and_backward(x, qkv, grad) for x in forwards]


def _lstm(tiny: bool) -> list[Run]:
    """A layer without a projection and one with; between them they have every kind of product."""
    steps, batch, units = (1, 2, 16) if tiny else (100, 64, 512)

    def training(projection: int) -> Run:
        layer = fastlm.nn.LSTM(units, units, proj_size=projection, device=DEVICE, dtype=HALF)
        x = torch.randn(steps, batch, units, dtype=HALF, device=DEVICE)
        grad = torch.randn_like(x[..., : projection or units])
        return forward_and_backward(lambda: layer(x)[0], list(layer.parameters()), grad)

    return [training(0), training(units // 4)]


def _attention_entry(width: int, kernel: str) -> Entry:
    # The short kernel's keys decide which sequences are short.
    fields = ("queries", "warps", "stages") if kernel == "short" else attention_settings.Tile._fields
    return Entry(
        attention_settings, "HALF", (width, kernel), fields, functools.partial(_attention, width, kernel)
    )


_TILED = ("forward", "query_gradients", "key_gradients")
# The most used come first, in case time runs out.
ENTRIES = [
    *(_attention_entry(64, kernel) for kernel in (*_TILED, "short")),
    *(
        Entry(recurrent_settings, "STEPPED", (name,), recurrent_settings.Setting._fields, _lstm)
        for name in recurrent_settings.Settings._fields
    ),
    Entry(recurrent_settings, "PERSISTENT", (), ("depth_bytes", "warps"), _lstm),
    *(_attention_entry(width, kernel) for width in (128, 256) for kernel in _TILED),
]


def _member(holder: Any, key: int | str) -> Any:
    return getattr(holder, key) if isinstance(key, str) else holder[key]


def look_up(table: Any, path: Sequence[int | str]) -> Any:
    return functools.reduce(_member, path, table)


def replaced(holder: Any, path: Sequence[Any], value: Any) -> Any:
    if not path:
        return value
    change = {path[0]: replaced(_member(holder, path[0]), path[1:], value)}
    return holder | change if isinstance(holder, dict) else holder._replace(**change)


def rewritten(module: ModuleType, table: str, path: Sequence[int | str], value: Any) -> str:
    """The module's source, with the named tuple at `path` in `table` changed to `value`."""
    source, holder = Path(inspect.getfile(module)).read_text(encoding="utf-8"), getattr(module, table)
    assignments = (x for x in ast.parse(source).body if isinstance(x, ast.Assign))
    node: Any = next(x.value for x in assignments if ast.unparse(x.targets[0]) == table)
    for key in path:
        if isinstance(node, ast.Dict):
            members = dict(zip(holder, node.values, strict=True))
        else:
            members = dict(zip(holder._fields, node.args, strict=False)) | {
                x.arg: x.value for x in node.keywords
            }
        node, holder = members[key], _member(holder, key)
    lines = source.splitlines(keepends=True)
    before, after = (
        lines[node.lineno - 1][: node.col_offset],
        lines[node.end_lineno - 1][node.end_col_offset :],
    )
    lines[node.lineno - 1 : node.end_lineno] = [f"{before}{type(value).__name__}{tuple(value)}{after}"]
    return "".join(lines)


def _neighbours(setting: Any, field: str) -> Iterator[Any]:
    now, (least, most) = getattr(setting, field), _LIMITS[field]
    steps = (now - 1, now + 1) if field == "stages" else (now // 2, now * 2)
    return (setting._replace(**{field: x}) for x in steps if least <= x <= most)


def search(start: Any, fields: Sequence[str], seconds: Callable[[Any, float], float]) -> Any:
    """One round of coordinate descent. `seconds(setting, bar)` may give up once it cannot beat `bar`."""
    best, least = start, seconds(start, torch.inf)
    for field in fields:
        for candidate in _neighbours(best, field):
            if (taken := seconds(candidate, _CLEARLY_FASTER * least)) < _CLEARLY_FASTER * least:
                best, least = candidate, taken
    return best


def _does_not_fit(*args: Any) -> None:
    raise TritonError("the layer does not fit the persistent kernel")


def _spills(runs: Sequence[Run]) -> bool:
    kernels, launch = [], JITFunction.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda *x, **y: kernels.append(launch(*x, **y)) or kernels[-1])
        for run in runs:
            run()
    return any(registers_and_spills(kernel)[1] for kernel in set(kernels))


def _seeded(run: Run) -> Any:
    torch.manual_seed(0)
    return run()


def name_of(entry: Entry) -> str:
    return "-".join(map(str, (entry.table, *entry.path)))


@pytest.mark.parametrize("entry", ENTRIES, ids=name_of)
def test_tune(
    entry: Entry, pytestconfig: pytest.Config, monkeypatch: pytest.MonkeyPatch, record_property: Any
) -> None:
    tiny, table = pytestconfig.option.tiny, getattr(entry.module, entry.table)
    monkeypatch.setenv("FASTLM_PERSISTENT", str(int(entry.table == "PERSISTENT")))
    if entry.table == "PERSISTENT":  # or a setting that does not fit would be timed on the stepped kernel
        monkeypatch.setattr(recurrent_stepped, "run", _does_not_fit)
    row = table_row({x: x for x in table}, chip_of(torch.empty(0, device=DEVICE)))
    path, runs = (row, *entry.path), [synchronised(run) for run in entry.workloads(tiny)]
    start, expected = look_up(table, path), [_seeded(run) for run in runs]

    def adopt(setting: Any) -> None:
        table.update(replaced(table, path, setting))

    def seconds(setting: Any, bar: float) -> float:
        adopt(setting)
        total = 0.0
        for run, result in zip(runs, expected, strict=True):
            try:
                check_agreement({OURS: result, str(setting): _seeded(run)}, _TOLERANCE)
            except TritonError:  # it does not compile, or does not fit the chip
                return torch.inf
            if (total := total + min(clock(run) for _ in range(1 if tiny else 20))) >= bar:
                return total
        return torch.inf if setting != start and _spills(runs) else total

    try:
        best = search(start, entry.fields[-1:] if tiny else entry.fields, seconds)
    finally:
        adopt(start)
    source = rewritten(entry.module, entry.table, path, best)
    if best != start and not tiny:
        adopt(best)
        Path(inspect.getfile(entry.module)).write_text(source, encoding="utf-8")
        record_property("tuned", f"{entry.table}{list(path)}: {start} to {best}")
