import functools

import pytest

from fastlm.training.monitor import Monitor
from tests.training.finetune.toys import save_base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of an untrained "bert", "gpt" or "elmo"."""
    return functools.cache(lambda kind: save_base(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing takes longer than these runs, and the loop's own tests cover it."""
    monkeypatch.setattr(Monitor, "draw", lambda self: None)
