"""What every differentiable op promises."""

import threading
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastlm
from fastlm.ops import backends
from fastlm.ops.attention import packed_self_attention
from fastlm.ops.dropout import dropout
from fastlm.ops.gelu import bias_gelu
from fastlm.ops.layer_norm import add_layer_norm
from fastlm.ops.linear import linear
from fastlm.ops.recurrent import recurrent
from fastlm.ops.schedule import Schedule
from fastlm.spec import Cell, Weights
from tests.accuracy import results_of

OFFSETS, LABELS, SIZES = torch.tensor([0, 2, 5]), torch.tensor([1, -100, 4]), torch.tensor([2, 2, 1])


def lstm(x, h, c, *weights):
    schedule = Schedule(3, 2, batch_sizes=SIZES)
    return recurrent(x, (h, c), [Weights(*weights)], Cell("lstm", 2.0, 2.0), schedule, [True])[0]


OPS = {
    "attention": (lambda q, k: fastlm.attention(q, k, k, causal=True, dropout=0.2), [(1, 2, 3, 4)] * 2),
    "packed": (lambda qkv: packed_self_attention(qkv, OFFSETS), [(5, 3, 1, 4)]),
    "lstm": (lstm, [(5, 1, 3), (1, 2, 2), (1, 2, 3), (12, 3), (12, 2), (12,), (12,), (2, 3)]),
    "layer_norm": (lambda *x: torch.mul(*add_layer_norm(*x, 1e-5, 0.2)), [(3, 5), (3, 5), (5,), (5,)]),
    "gelu": (bias_gelu, [(3, 5), (5,)]),
    "dropout": (lambda x: dropout(x, 0.4) ** 2, [(3, 5)]),
    "linear": (linear, [(2, 3, 5), (4, 5), (4,)]),
    "loss": (lambda *x: fastlm.linear_cross_entropy(*x, LABELS), [(3, 4), (6, 4)]),
    "losses": (lambda *x: fastlm.linear_cross_entropy(*x, LABELS, reduction="none"), [(3, 4), (6, 4)]),
}


@pytest.fixture(params=OPS)
def op(request):
    """An op, and a maker of its inputs."""
    function, shapes = OPS[request.param]
    return function, lambda **options: [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def seeded(function):
    def run(*inputs):
        torch.manual_seed(3)
        return function(*inputs)

    return run


def test_strided_and_repeated_backward(backend, op):
    function, make = op
    inputs = make(device=backend)
    out = function(*inputs)
    strided = torch.randn(*out.shape, 2, device=backend)[..., 0]
    for upstream in (strided, torch.ones((), device=backend).expand(out.shape)):
        first, second = (
            torch.autograd.grad(out, inputs, x, retain_graph=True) for x in (upstream, upstream.contiguous())
        )
        torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


def test_strided_inputs(backend, op):
    function, make = op
    inputs = make(device=backend)
    strided = [torch.stack([x, x], dim=-1)[..., 0] for x in inputs]
    torch.testing.assert_close(results_of(function, strided), results_of(function, inputs))


def test_first_and_second_derivatives(op):
    function, make = op
    inputs = make(dtype=torch.float64)
    assert torch.autograd.gradcheck(seeded(function), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded(function), inputs, fast_mode=True)
    total = function(*inputs).sum()
    fused, with_graph = (
        torch.autograd.grad(total, inputs, retain_graph=True, create_graph=x) for x in (False, True)
    )
    torch.testing.assert_close(with_graph, fused)


def test_checkpointing_draws_the_same_mask(backend, op):
    function, make = op
    inputs = make(device=backend)
    recomputed = results_of(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs)
    torch.testing.assert_close(recomputed, results_of(function, inputs), rtol=0, atol=0)


def test_autocast(op):
    function, make = op
    inputs = make()
    mixed = results_of(torch.autocast("cpu", torch.bfloat16)(function), inputs)
    torch.testing.assert_close(mixed, results_of(function, inputs), rtol=0.1, atol=0.1, check_dtype=False)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastlm":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(op, dynamic):
    torch.compiler.reset()
    function, make = op
    inputs = make()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(results_of(compiled, inputs), results_of(function, inputs))


def test_operators_pass_opcheck(op, monkeypatch):
    function, make = op
    with monkeypatch.context() as patch, Recorder() as recorder:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        inputs = make()
        function(*inputs).sum().backward()
        fastlm.clip_grad_norm_(inputs, 0.1)
    assert len(recorder.calls) >= 3
    for operator, args in recorder.calls:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))


def test_threads_do_not_interfere():
    layer, x = fastlm.nn.LSTM(64, 256), torch.randn(20, 4, 64)
    expected, found = layer(x)[0], []
    threads = [threading.Thread(target=lambda: found.extend(layer(x)[0] for _ in range(5))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(found, [expected] * 15)


def test_a_fallback_warns_once_with_its_reason(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    x = torch.randn(3, 1, 2, 4, 8)
    with pytest.warns(UserWarning, match=r"reference implementation: torch\.func"):
        mapped = torch.vmap(fastlm.attention)(x, x, x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.vmap(fastlm.attention)(x, x, x)
    torch.testing.assert_close(mapped[:, 0], fastlm.attention(x[:, 0], x[:, 0], x[:, 0]))


def test_unknown_backend():
    with pytest.raises(ValueError, match="unknown backend 'gpu'"), fastlm.backend("gpu"):
        pass


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_runs_on_the_tensors_device_and_current_stream(op):
    function, make = op
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    inputs = make(device=device)
    expected = results_of(function, inputs)
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would run before its inputs exist
        late = [x.clone() for x in inputs]
        with torch.cuda.device(0):
            found = results_of(function, late)
    stream.synchronize()
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_graph_replay_draws_a_new_mask():
    x, graph = torch.ones(8, 64, device="cuda"), torch.cuda.CUDAGraph()
    dropout(x, 0.5)
    with torch.cuda.graph(graph):
        out = dropout(x, 0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def on_both_backends(compute):
    found = compute()
    with fastlm.backend("reference"):
        torch.testing.assert_close(found, compute(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:fastlm is using its slow reference")
def test_tensors_whose_memory_is_not_their_values(op):
    """The derivative of sgn has no memory at all, and a view may hold a negation that is yet to be done."""
    function, make = op
    first, *rest = make()
    on_both_backends(lambda: results_of(lambda *x: function(*x).sgn(), [first, *rest]))
    on_both_backends(
        lambda: results_of(lambda x, *y: torch._neg_view(function(torch._neg_view(x), *y)), [first, *rest])
    )


def test_batched_gradients(op):
    function, make = op
    first, *rest = make()

    def jacobian():
        torch.manual_seed(1)
        return torch.autograd.functional.jacobian(
            lambda x: function(x, *rest).flatten()[:3], first, vectorize=True
        )

    on_both_backends(jacobian)
