"""The stepped and the persistent recurrent kernels against the reference, across several tiles."""

import copy

import pytest
import torch

import fastlm
from fastlm.models.elmo_config import ELMoConfig
from tests.kernels.recurrent_cases import DEVICE, Case, run

triton = pytest.importorskip("triton")

from fastlm.kernels import launch, recurrent_persistent, recurrent_stepped  # noqa: E402
from tests.kernels.recurrent_threads import Threads  # noqa: E402

on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter")

CASES = {
    "lstm": Case(),
    "three phases": Case(units=18, projection=7, lengths=(2, 1), reverse=(True,), norm=True, extras=True),
    "wide projection": Case(units=5, projection=18, lengths=(2, 2), reverse=(False,)),
    "gru in slices": Case("gru", units=90, lengths=(2, 1), reverse=(True,), extras=True),
    "two tiles of rows": Case("tanh", lengths=(2,) * 65 + (1,), reverse=(False,)),
    "trailing empty step": Case("relu", units=3, lengths=(2, 1), padding=1),
}


@pytest.fixture(autouse=True)
def _exact_products():
    """The interpreter multiplies exactly even where TF32 is allowed, as it must be for persistent float32."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee" if DEVICE == "cuda" else "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def persistent(monkeypatch):
    """Asks for the persistent kernel, and fails if the stepped one runs. Off a GPU, gives `Threads`."""
    monkeypatch.setenv("FASTLM_PERSISTENT", "1")
    monkeypatch.setattr(recurrent_stepped, "run", lambda *args: pytest.fail("the stepped kernel ran"))
    monkeypatch.setattr(launch, "stand_in", launch.CHIPS[90])
    return None if DEVICE == "cuda" else Threads(monkeypatch, recurrent_persistent.persistent_kernel)


def assert_agrees(case, dtype=torch.float32, train=True):
    """A race or a wrong tile errs by a value's whole size; the accuracy rule is tested with the layers."""
    tolerance = 8 * torch.finfo(dtype).eps + 64 * torch.finfo(torch.float32).eps
    exact = run(case, "reference", torch.float64, train=train)
    for found, expected in zip(run(case, dtype=dtype, train=train), exact, strict=True):
        size = expected.abs().max().item()
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * size)


@pytest.mark.parametrize(
    "name", ["wide projection", "gru in slices", "two tiles of rows", "trailing empty step"]
)
def test_stepped(name):
    assert_agrees(CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_persistent(persistent, name):
    assert_agrees(CASES[name], torch.float16 if DEVICE == "cuda" else torch.float32)


def test_persistent_inference_reuses_its_two_slots(persistent):
    assert_agrees(Case(lengths=(4, 3), reverse=(True,)), torch.float16, train=False)


@interpreted
@pytest.mark.parametrize(("processors", "teams"), [(3, 1), (9, 2)])
def test_teams_share_out_the_tiles_of_rows(persistent, monkeypatch, processors, teams):
    monkeypatch.setattr(launch, "stand_in", launch.stand_in._replace(processors=processors))
    assert_agrees(CASES["two tiles of rows"], train=False)
    assert persistent.grids == [(teams, 2, 1)]


@interpreted
def test_threads_expose_a_missing_barrier(persistent, monkeypatch):
    monkeypatch.setattr(recurrent_persistent, "_meet", lambda counter, arrivals, patience: arrivals)
    with pytest.raises(AssertionError, match="not close"):
        assert_agrees(Case("tanh", lengths=(2,), reverse=(False,)), train=False)


@interpreted
def test_an_expired_wait_traps(persistent, monkeypatch):
    monkeypatch.setattr(recurrent_persistent, "PATIENCE", 5)
    persistent.stalled.append((0, 1, 0))
    with pytest.raises(triton.TritonError, match="trap;"):
        run(Case("tanh", lengths=(2,), reverse=(False,)), train=False)


@interpreted
@pytest.mark.parametrize(
    ("switch", "chip", "precision"),
    [
        ("0", {}, "tf32"),
        ("1", {"processors": 3}, "tf32"),
        ("1", {"shared_bytes": 8192}, "tf32"),
        ("1", {"capability": 75}, "tf32"),
        ("1", {}, "ieee"),
    ],
)
def test_stepped_serves_unless_persistent_is_asked_for_and_fits(
    persistent, monkeypatch, switch, chip, precision
):
    monkeypatch.setenv("FASTLM_PERSISTENT", switch)
    monkeypatch.setattr(launch, "stand_in", launch.stand_in._replace(**chip))
    torch.backends.cuda.matmul.fp32_precision = precision
    with pytest.raises(pytest.fail.Exception, match="the stepped kernel ran"):
        run(Case())


def test_whole_elmo():
    config = ELMoConfig(hidden_size=12, projection_size=6, character_size=4, filters=((1, 4), (3, 8)))
    model = fastlm.ELMo(config).eval()
    characters, upstream = model.encode([["a"], ["the", "cat"]]), torch.randn(2, 2, 12)

    def results(backend, model):
        with fastlm.backend(backend):
            out = model(characters)
            loss = (out.mixed * upstream.to(out.mixed)).sum()
            return [out.layers, *out.state, *torch.autograd.grad(loss, list(model.parameters()))]

    exact = results("reference", copy.deepcopy(model).double())
    found = results("triton", model.to(DEVICE))
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)


@on_gpu
@pytest.mark.parametrize("switch", ["0", "1"])
def test_forward_and_backward_replay_in_a_graph(monkeypatch, switch):
    monkeypatch.setenv("FASTLM_PERSISTENT", switch)
    layer = fastlm.nn.LSTM(32, 256, bidirectional=True).to(DEVICE, torch.float16).requires_grad_(False)
    x = torch.randn(9, 70, 32, device=DEVICE, dtype=torch.float16, requires_grad=True)

    def step():
        output = layer(x)[0]
        return output.detach(), *torch.autograd.grad(output.sum(), x)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, step())


@on_gpu
@pytest.mark.parametrize("switch", ["0", "1"])
def test_many_programs_and_steps_give_the_same_bits_each_time(monkeypatch, switch):
    """The interpreter cannot show a fault in memory ordering; this can."""
    monkeypatch.setenv("FASTLM_PERSISTENT", switch)
    case = Case(units=256, lengths=tuple(range(200, 0, -2)))
    assert_agrees(case, torch.float16)
    first = run(case, dtype=torch.float16)
    for _ in range(5):
        torch.testing.assert_close(run(case, dtype=torch.float16), first, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    torch.testing.assert_close(run(Case(), device="cuda:1"), run(Case()), check_device=False)
