import json
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu_report, tuning
from benchmarks.gpu_report import Part, run_part

CASES = """
import os, sys, time, types, pytest

def test_fails(): assert 1 == 2
def test_crashes(): os.kill(os.getpid(), 9)
def test_hangs(): time.sleep(60)
def test_skips(): pytest.skip("no reason to run")

def test_breaks_cuda():
    def synchronize(): raise RuntimeError("an illegal memory access was encountered")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    synchronize()

def test_passes(record_property):
    assert "torch" not in sys.modules
    record_property("tuned", "a tile")
"""


def part_for(folder, source, **options):
    (folder / "test_cases.py").write_text(source)
    (folder / "pytest.ini").touch()
    defaults = {"seconds": 100, "case_seconds": 2, "environment": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    return Part([str(folder)], **defaults | options)


def outcomes(cases):
    return {case["case"].split("::")[-1]: case["outcome"] for case in cases}


def test_no_fault_stops_the_other_cases(tmp_path):
    (tmp_path / "test_broken.py").write_text("import a_missing_module")
    cases = run_part(part_for(tmp_path, CASES))
    failures = ["test_broken.py", "test_fails", "test_crashes", "test_hangs", "test_breaks_cuda"]
    assert outcomes(cases) == dict.fromkeys(failures, "failed") | {
        "test_skips": "skipped",
        "test_passes": "passed",
    }
    assert "1 == 2" in cases[1]["message"]
    text = gpu_report.summary({"hardware": "A card", "versions": "", "parts": {"tests": cases}})
    for line in ("tests: 1 passed, 5 failed, 1 skipped, 0 not run", "::test_crashes", "tuned: a tile"):
        assert line in text


def test_workers_run_each_case_once(tmp_path):
    source = f"""
import pytest
@pytest.mark.parametrize("x", range(10))
def test_once(x): print(x, file=open({str(tmp_path / "log")!r}, "a"))
"""
    assert len(run_part(part_for(tmp_path, source, workers=3, case_seconds=60))) == 10
    assert sorted((tmp_path / "log").read_text().split()) == list("0123456789")


def test_cases_left_at_the_deadline_are_listed(tmp_path, monkeypatch):
    times = iter([gpu_report.time.time()] * 2)
    monkeypatch.setattr(gpu_report, "time", SimpleNamespace(time=lambda: next(times, float("inf"))))
    cases = run_part(
        part_for(tmp_path, "import os\ndef test_a(): os.kill(os.getpid(), 9)\ndef test_b(): pass")
    )
    assert outcomes(cases) == {"test_a": "failed", "test_b": "not run"}


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        (["no-such-tool"], "no-such-tool"),
        ([sys.executable, "-c", "print('Invalid read'); exit(86)"], "Invalid read"),
    ],
)
def test_a_missing_or_complaining_sanitizer_is_a_failure(tmp_path, wrapper, words):
    (case,) = run_part(part_for(tmp_path, "", wrapper=wrapper))
    assert case["outcome"] == "failed"
    assert words in case["message"]


def test_parts_run_apart_share_one_report(tmp_path, monkeypatch):
    for name, outcome, status in [("tests", "failed", 1), ("tuning", "passed", 0)]:
        monkeypatch.setattr(gpu_report, "run_part", lambda part, x=outcome: [{"case": "a", "outcome": x}])
        assert gpu_report.main([name, "--rehearse", "--out", str(tmp_path)]) == status
    assert list(json.loads((tmp_path / "gpu-rehearsal.json").read_text())["parts"]) == ["tests", "tuning"]


def test_search_keeps_only_clear_gains():
    start = tuning.attention_settings.Tile(64, 64, 4, 3)

    def seconds(tile, bar):
        return float("inf") if tile.warps == 8 else 1 - 0.2 * (tile.keys == 128) - 0.01 * (tile.stages == 2)

    assert tuning.search(start, start._fields, seconds) == start._replace(keys=128)


@pytest.mark.parametrize("entry", tuning.ENTRIES, ids=tuning.name_of)
def test_rewriting_changes_one_entry_of_the_table(entry):
    table, path = getattr(entry.module, entry.table), (90, *entry.path)
    changed = tuning.look_up(table, path)._replace(warps=32)
    exec(tuning.rewritten(entry.module, entry.table, path, changed), names := {})
    assert names[entry.table] == tuning.replaced(table, path, changed) != table


@pytest.mark.exhaustive
def test_rehearsal(tmp_path):
    status = gpu_report.main(["--rehearse", "--out", str(tmp_path)])
    text = (tmp_path / "gpu-rehearsal.md").read_text(encoding="utf-8")
    assert status == 0, text
    assert "| Attention, dense" in text
