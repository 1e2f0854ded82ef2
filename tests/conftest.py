import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fastlm

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the real data is not in {folder}")
    return folder


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    """Runs a test on each backend, and yields the device that its tensors belong on."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with fastlm.backend(request.param):
        yield torch.device("cuda" if request.param == "triton" and HAS_GPU else "cpu")
