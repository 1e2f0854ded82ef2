"""Runs the Python samples of the pages that need no download."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md", "docs/transformer-layers.md"])
def test_samples_run(page):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    exec(compile("\n".join(samples), page, "exec"), {})
