from dataclasses import replace

import pytest
import torch

from benchmarks.harness import OURS, check_agreement
from benchmarks.machine import DEVICE, peak_memory
from benchmarks.publish import BEGIN, END, publish
from benchmarks.results import Result, read, record, summarise

RESULT = Result("GRU", "small", "torch.nn", "seconds", 0.001, 0.002, 2.0, 3, 1.5, 0.5, "fastlm 0.1")


@pytest.mark.parametrize(
    "theirs",
    [
        (torch.ones(3) * 1.01, "a"),
        (torch.ones(3) * torch.nan, "a"),
        (torch.ones(1), "a"),
        (torch.ones(3), "b"),
    ],
)
def test_contenders_that_disagree_are_refused(theirs):
    ours = (torch.ones(3), "a")
    check_agreement({OURS: ours, "peer": (torch.ones(3) * 1.0001, "a")}, 1e-3)
    with pytest.raises(AssertionError, match="peer disagrees"):
        check_agreement({OURS: ours, "peer": theirs}, 1e-3)


def test_peak_memory_counts_what_is_alive_at_once():
    def run():
        for _ in range(3):
            torch.cat([torch.empty(1024, device=DEVICE), torch.empty(1024, device=DEVICE)])

    assert peak_memory(run)[0] == 4 * 4096


@pytest.mark.parametrize(("other", "mean", "missed"), [(8, 4, False), (1, 2**0.5, True)])
def test_a_row_is_judged_by_its_geometric_mean(other, mean, missed):
    (row,) = summarise([RESULT, replace(RESULT, shape="large", ratio=other)])
    assert (row.mean("ratio"), row.missed) == (pytest.approx(mean), missed)


def test_one_lost_shape_misses_the_target():
    (row,) = summarise([replace(RESULT, ratio=100), replace(RESULT, shape="large", ratio=0.9)])
    assert row.missed


def test_recording_merges_and_publishing_keeps_the_rest_of_the_page(tmp_path):
    large, again = replace(RESULT, shape="large"), replace(RESULT, ratio=8.0)
    record("Some CPU, 2 threads", [RESULT, large], tmp_path)
    assert read(record("Some CPU, 2 threads", [again], tmp_path)) == ("Some CPU, 2 threads", [again, large])
    record("Some CPU, 2 threads", [replace(RESULT, work="No headline")], tmp_path)
    (tmp_path / "docs").mkdir()
    pages = tmp_path / "README.md", tmp_path / "docs" / "benchmarks.md"
    for page in pages:
        page.write_text(f"before\n{BEGIN}stale{END}\nafter\n")
    publish(tmp_path, tmp_path)
    texts = [page.read_text(encoding="utf-8") for page in pages]
    for text in texts:
        assert text.startswith(f"before\n{BEGIN}")
        assert text.endswith(f"{END}\nafter\n")
        assert "4.00x" in text
        assert "stale" not in text
    assert ["No headline" in text for text in texts] == [False, True]
    assert (tmp_path / "docs" / "benchmarks.png").exists()
