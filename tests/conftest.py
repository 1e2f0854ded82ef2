import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fastlm
from fastlm import native
from fastlm.ops.backends import LITTLE_WORK
from tests.accuracy import Target

HAS_GPU = torch.cuda.is_available()
torch.backends.cudnn.allow_tf32 = False  # PyTorch's float32 layers are a yardstick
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


@pytest.fixture(autouse=True)
def _kernels_take_little_work(request, monkeypatch):
    """The tests' sizes would otherwise go to PyTorch's ops."""
    if not request.node.get_closest_marker("usual_thresholds"):
        for op in LITTLE_WORK:
            monkeypatch.setitem(LITTLE_WORK, op, 0)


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


@pytest.fixture(params=["reference", *native.instruction_sets(), "triton"])
def target(request):
    """Like `backend`, with the C++ backend once for each instruction set, on three threads."""
    name = request.param
    if name == "triton":
        pytest.importorskip("triton")
    is_cpp = name not in ("reference", "triton")
    instruction_set, threads = native.instruction_set(), torch.get_num_threads()
    if is_cpp:
        native.use_instruction_set(name)
        torch.set_num_threads(3)
    with fastlm.backend("cpu" if is_cpp else name):
        yield Target(name, torch.device("cuda" if name == "triton" and HAS_GPU else "cpu"))
    native.use_instruction_set(instruction_set)
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _poisoned_buffers(request, monkeypatch):
    """In tests that use `target`, fresh buffers hold NaN, so a kernel that skips an element is caught."""
    if "target" in request.fixturenames:
        for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
            monkeypatch.setattr(owner, name, _poisoning(getattr(owner, name)))


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        buffer = allocate(*args, **kwargs)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    return poisoned
