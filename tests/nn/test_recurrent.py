"""The recurrent layers against torch.nn, and their extra options against the reference."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastlm
from tests.accuracy import assert_accurate, each_dtype, results_of

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 2}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}


def as_function(layer, call=lambda run, x, state: run(x, state), **options):
    """function(x, *state, *parameters), so that one helper can check all the gradients."""
    names = [name for name, _ in layer.named_parameters()]

    def function(x, *rest):
        state, parameters = rest[: -len(names)], dict(zip(names, rest[-len(names) :], strict=True))
        state = state[0] if len(state) == 1 else state or None
        return call(lambda *args: functional_call(layer, parameters, args, options), x, state)

    return function


def inputs_for(layer, steps, batch, with_state=True):
    x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), layer.input_size)
    sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    state = [torch.randn(layer.num_layers * (1 + layer.bidirectional), batch, size) for size in sizes]
    return [x, *(state if with_state else []), *(parameter.detach() for parameter in layer.parameters())]


def moved(tensors, target, dtype=torch.float32):
    target.require(dtype)
    return [x.to(target.device, dtype) for x in tensors]


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_accuracy(target, dtype, kind):
    name, options = KINDS[kind]
    units, steps, batch = (19, 3, 3) if target.interpreted else (147, 7, 9)
    options = {**options, "proj_size": units // 2} if kind == "projected" else options
    ours, peer = (getattr(package, name)(21, units, **options) for package in (fastlm.nn, torch.nn))
    assert_accurate(
        as_function(ours), moved(inputs_for(ours, steps, batch), target, dtype), as_function(peer)
    )


def test_random_arguments_match_pytorch(target):
    @settings(max_examples=5 if target.interpreted else 25)
    @given(
        kind=st.sampled_from(list(KINDS)),
        shape=st.tuples(st.integers(1, 5), st.integers(1, 8), st.integers(1, 9), st.integers(3, 40)),
        arguments=st.fixed_dictionaries(
            {"num_layers": st.integers(1, 2)}
            | dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
        ),
        form=st.sampled_from(["dense", "packed", "lengths", "unbatched"]),
        with_state=st.booleans(),
    )
    def check(kind, shape, arguments, form, with_state):
        (name, options), (steps, batch, features, units) = KINDS[kind], shape
        ours, peer = (
            getattr(package, name)(features, units, **arguments, **options)
            for package in (fastlm.nn, torch.nn)
        )
        assert list(ours.state_dict()) == list(peer.state_dict())
        inputs, lengths = inputs_for(ours, steps, batch, with_state), torch.randint(1, steps + 1, (batch,))
        if form == "unbatched":
            states = len(inputs) - len(list(ours.parameters()))
            inputs[:states] = [
                inputs[0].select(1 - ours.batch_first, 0),
                *(x[:, 0] for x in inputs[1:states]),
            ]

        def packed(run, x, state):
            output, state = run(
                pack_padded_sequence(x, lengths, ours.batch_first, enforce_sorted=False), state
            )
            return pad_packed_sequence(output, ours.batch_first, total_length=steps)[0], state

        if form == "lengths":
            functions = as_function(ours, lengths=lengths), as_function(peer, packed)
        else:
            functions = [
                as_function(layer, packed) if form == "packed" else as_function(layer)
                for layer in (ours, peer)
            ]
        torch.testing.assert_close(
            *(results_of(f, moved(inputs, target)) for f in functions), rtol=1e-4, atol=1e-5
        )

    check()


def test_random_extras_match_the_reference(target):
    sizes = [5, 18] if target.interpreted else [5, 18, 210]

    @settings(max_examples=10 if target.interpreted else 40)
    @given(
        kind=st.sampled_from([*KINDS, "projected", "sigmoid"]),
        shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 7, 20]), st.sampled_from(sizes)),
        arguments=st.fixed_dictionaries(
            {
                "num_layers": st.integers(1, 2),
                "norm": st.sampled_from([None, "layer"]),
                "recurrent_dropout": st.sampled_from([0.0, 0.3]),
            }
            | dict.fromkeys(["bias", "bidirectional", "residual", "recompute"], st.booleans())
        ),
        flags=st.tuples(*[st.booleans()] * 3),
    )
    def check(kind, shape, arguments, flags):
        (steps, batch, units), (clip, ragged, resets) = shape, flags
        name, options = KINDS.get(kind, ("RNN", {"nonlinearity": "sigmoid"}))
        width = units - 3 if kind == "projected" else units
        if kind == "projected":
            options = {"proj_size": width, "proj_clip": 0.1 if clip else None}
        if name == "LSTM" and clip:
            options = {**options, "cell_clip": 0.6}
        layer = getattr(fastlm.nn, name)(
            width * (1 + arguments["bidirectional"]), units, **arguments, **options
        )
        function = as_function(
            layer,
            lengths=torch.randint(steps + 1, (batch,)).tolist() if ragged else None,
            reset=torch.rand(steps, batch, device=target.device) < 0.3 if resets else None,
        )
        inputs = moved(
            inputs_for(layer, steps, batch),
            target,
            torch.float32 if target.name == "triton" else torch.float64,
        )
        found = results_of(function, inputs)
        with torch.no_grad():
            torch.manual_seed(1)
            torch.testing.assert_close(function(*inputs)[0], found[0], rtol=1e-4, atol=1e-5)
        layer.recompute = False
        with fastlm.backend("reference"):
            expected = results_of(function, [x.double() for x in inputs])
        for ours, exact in zip(found, expected, strict=True):
            tolerance = (1e-4 if target.name == "triton" else 1e-10) * (1 + exact.abs().max().item())
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)

    check()


@each_dtype
@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_accuracy_with_every_extra(target, dtype, kind):
    name, options = (
        ("GRU", {}) if kind == "gru" else ("LSTM", {"proj_size": 17, "cell_clip": 9, "proj_clip": 9})
    )
    layer = getattr(fastlm.nn, name)(
        12, 35, bidirectional=True, norm="layer", recurrent_dropout=0.2, **options
    )
    function = as_function(layer, lengths=[2, 0, 3, 3])
    assert_accurate(function, moved(inputs_for(layer, 3, 4), target, dtype))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_empty_row_keeps_its_state(target, as_tensor):
    layer = fastlm.nn.LSTM(3, 4, bidirectional=True)
    lengths = torch.tensor([2, 0, 3], device=target.device) if as_tensor else [2, 0, 3]
    inputs = moved(inputs_for(layer, 3, 3), target)
    inputs[0][:, 1] = inputs[0][2, 0] = torch.nan
    results = results_of(as_function(layer, lengths=lengths), inputs)
    output, h, c, grad_x = results[:4]
    assert all(x.isfinite().all() for x in results)
    assert not any(x.any() for x in (output[:, 1], output[2, 0], grad_x[:, 1]))
    torch.testing.assert_close([h[:, 1], c[:, 1]], [inputs[1][:, 1], inputs[2][:, 1]], rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_input(target, steps, batch):
    layer = fastlm.nn.GRU(3, 4)
    inputs = moved(inputs_for(layer, steps, batch), target)
    output, h, _, _, *weight_grads = results_of(as_function(layer), inputs)
    assert output.shape == (steps, batch, 4)
    assert torch.equal(h, inputs[1])
    assert not any(grad.any() for grad in weight_grads)


def test_reverse_pass_starts_at_the_last_real_step(backend):
    layer, x = fastlm.nn.LSTM(3, 4, bidirectional=True).to(backend), torch.randn(3, 2, 3, device=backend)
    torch.testing.assert_close(layer(x, lengths=[3, 1])[0][:1, 1], layer(x[:1, 1])[0])


@pytest.mark.parametrize("recompute", [False, True])
def test_reset_is_a_boundary_in_both_directions(backend, recompute):
    layer = fastlm.nn.LSTM(3, 4, 2, bidirectional=True, recompute=recompute).to(backend)
    x = torch.randn(4, 1, 3, device=backend, requires_grad=True)
    output, _ = layer(x, reset=torch.tensor([[False], [False], [True], [False]], device=backend))
    torch.testing.assert_close(output, torch.cat([layer(x[:2])[0], layer(x[2:])[0]]))
    for side, other in ((slice(2), slice(2, 4)), (slice(2, 4), slice(2))):
        (grad,) = torch.autograd.grad(output[side].sum(), x, retain_graph=True)
        assert grad[side].all()
        assert not grad[other].any()


def test_training_governs_dropout_only(backend):
    layer = fastlm.nn.LSTM(3, 4, 2, dropout=0.5, recurrent_dropout=0.5).to(backend)
    plain, x = torch.nn.LSTM(3, 4, 2).to(backend), torch.randn(3, 2, 3, device=backend)
    plain.load_state_dict(layer.state_dict())
    assert not torch.allclose(layer(x)[0], plain(x)[0])
    torch.testing.assert_close(results_of(layer.eval(), [x]), results_of(plain, [x]), rtol=1e-3, atol=1e-4)


def test_recurrent_dropout_uses_one_mask_a_sequence():
    layer = fastlm.nn.RNN(1, 64, nonlinearity="relu", bias=False, recurrent_dropout=0.5)
    layer.load_state_dict({"weight_ih_l0": torch.zeros(64, 1), "weight_hh_l0": torch.eye(64)})
    output, _ = layer(torch.zeros(3, 2, 1), torch.ones(1, 2, 64))
    assert output[0].unique().tolist() == [0, 2]
    assert torch.equal(output[2], output[0] * 4)


def test_residual_joins_layers_of_equal_width():
    layer, x = fastlm.nn.GRU(3, 4, 2, residual=True), torch.randn(5, 2, 3)
    first, second = torch.nn.GRU(3, 4), torch.nn.GRU(4, 4)
    for part, weights in zip((first, second), layer.all_weights, strict=True):
        part.load_state_dict(dict(zip(part.state_dict(), weights, strict=True)))
    middle = first(x)[0]
    torch.testing.assert_close(layer(x)[0], second(middle)[0] + middle)


def test_layer_norm_is_that_of_each_part():
    layer, x, h = fastlm.nn.RNN(3, 6, norm="layer"), torch.randn(1, 2, 3), torch.randn(1, 2, 6)
    w = {name: torch.nn.init.normal_(parameter) for name, parameter in layer.named_parameters()}
    parts = [
        torch.nn.functional.layer_norm(v @ w[f"weight_{p}_l0"].T, (6,), w[f"gain_{p}_l0"], w[f"bias_{p}_l0"])
        for v, p in ((x, "ih"), (h, "hh"))
    ]
    torch.testing.assert_close(layer(x, h)[0], sum(parts).tanh())


@pytest.mark.filterwarnings("ignore:fastlm is using")
def test_batch_norm_leaves_padding_out_and_keeps_running_statistics():
    layer, x, h = fastlm.nn.RNN(3, 6, norm="batch"), torch.randn(1, 5, 3), torch.randn(1, 5, 6)
    norm = torch.nn.BatchNorm1d(6)
    for training in (True, False):
        from_state = norm.train(training)(h[0, :4] @ layer.weight_hh_l0.T) + layer.bias_hh_l0
        expected = (x[0, :4] @ layer.weight_ih_l0.T + layer.bias_ih_l0 + from_state).tanh()
        torch.testing.assert_close(layer.train(training)(x, h, lengths=[1, 1, 1, 1, 0])[0][0, :4], expected)


def test_current_weights_are_always_used(backend):
    layer, x = fastlm.nn.LSTM(3, 4).to(backend), torch.randn(8, 2, 3, device=backend)
    plain = torch.nn.LSTM(3, 4).to(backend)
    plain.load_state_dict(layer.state_dict())
    for module in (layer, plain):
        torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
        module(x)
        module.weight_ih_l0.data.mul_(2)
        module.parametrizations.weight_hh_l0.original0.data.mul_(3)
        module(x)[0].sum().backward()
    grads = [[parameter.grad for parameter in module.parameters()] for module in (layer, plain)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("steps", "batch"), [(65536, 1), (2, 70000)])
def test_no_limit_but_memory(steps, batch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, peer = fastlm.nn.LSTM(2, 3).to(device), torch.nn.LSTM(2, 3)
    peer.load_state_dict(ours.state_dict())
    x = torch.randn(steps, batch, 2)
    torch.testing.assert_close(results_of(ours, [x.to(device)]), results_of(peer, [x]), check_device=False)


@pytest.mark.parametrize("ragged", [False, True])
def test_compiles_whole_once_for_all_lengths(ragged):
    layer = fastlm.nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True, norm="layer" if ragged else None)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (5, 6, 11):
        lengths = torch.tensor([steps - 3, steps - 1]) if ragged else None
        x = torch.randn(2, steps, 3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found, expected = (
                results_of(lambda x, f=f, n=lengths: f(x, lengths=n), [x]) for f in (compiled, layer)
            )
        torch.testing.assert_close(found, expected)


def test_pickling_and_copies():
    layer, x = fastlm.nn.RNN(3, 4, nonlinearity="sigmoid", norm="layer"), torch.randn(5, 2, 3)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x)[0], layer(x)[0])


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [False, True])
def test_lstm_cell(target, batch, bias):
    ours, peer = fastlm.nn.LSTMCell(5, 7, bias), torch.nn.LSTMCell(5, 7, bias)
    for state in ([], [torch.randn(*batch, 7), torch.randn(*batch, 7)]):
        inputs = moved([torch.randn(*batch, 5), *state, *ours.parameters()], target)
        assert_accurate(as_function(ours), inputs, as_function(peer))


LSTM, X = fastlm.nn.LSTM(3, 4), torch.zeros(5, 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: LSTM(torch.zeros(5, 2, 4)), ValueError, "the last of size 3"),
        (lambda: LSTM(X.double()), TypeError, "weight_ih must be torch.float64"),
        (lambda: LSTM(X.to("meta")), ValueError, "must be on meta"),
        (lambda: LSTM(X, torch.zeros(1, 2, 4)), TypeError, "pair of tensors"),
        (lambda: LSTM(X, (torch.zeros(1, 3, 4),) * 2), ValueError, r"shape \(1, 2, 4\)"),
        (lambda: LSTM(X, lengths=[6, 1]), ValueError, "between 0 and 5"),
        (lambda: LSTM(X, lengths=[-1, 1]), ValueError, "between 0 and 5"),
        (lambda: LSTM(X, lengths=[1]), ValueError, "one for each row"),
        (lambda: LSTM(X, lengths=[1.5, 2]), TypeError, "integers"),
        (lambda: LSTM(X, reset=torch.zeros(5, 2)), TypeError, "reset must be torch.bool"),
        (lambda: fastlm.nn.LSTM(3, 4, proj_clip=1.0), ValueError, "needs a proj_size"),
        (lambda: fastlm.nn.GRU(3, 4, norm="group"), ValueError, "norm must be"),
        (lambda: fastlm.nn.GRU(3, 4, residual=True), ValueError, "as wide as its output"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
