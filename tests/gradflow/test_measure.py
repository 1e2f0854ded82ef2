"""`gradient_flow` against explicit Jacobians and against the layers' own backward passes."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fastlm
from fastlm.nn import GRU, LSTM, RNN

SLOPES = {
    "tanh": lambda h: 1 - h**2,
    "sigmoid": lambda h: h * (1 - h),
    "relu": lambda h: (h > 0).to(h.dtype),
}


def squares(output, step):
    return (output - 1).square()


def assert_close(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected, dtype=torch.float64), rtol=1e-9, atol=1e-14)


def scaled_identity(gain, nonlinearity="relu"):
    """An RNN whose state stays where the activation is steepest, or for ReLU stays positive."""
    layer = RNN(1, 2, nonlinearity=nonlinearity, dtype=torch.float64).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.weight_hh_l0.fill_diagonal_(gain)
    layer.bias_hh_l0 += {"relu": 1, "tanh": 0, "sigmoid": -gain / 2}[nonlinearity]
    return layer


@given(st.sampled_from(list(SLOPES)), st.floats(0.2, 6), st.integers(2, 9), st.integers(0, 99))
def test_a_plain_rnn_follows_its_jacobians_and_stays_under_the_bound(nonlinearity, scale, step, seed):
    torch.manual_seed(seed)
    layer, x = RNN(3, 5, nonlinearity=nonlinearity, dtype=torch.float64), torch.randn(10, 2, 3).double()
    weight = layer.weight_hh_l0.detach().mul_(scale)
    flow = fastlm.gradient_flow(layer, x, squares, step=step)
    states = layer(x)[0].detach()
    gradients = [2 * (states[step] - 1)]
    for t in range(step, 0, -1):
        jacobians = torch.diag_embed(SLOPES[nonlinearity](states[t])) @ weight
        gradients.append((gradients[-1][:, None] @ jacobians)[:, 0])
    assert_close(flow.norms, [gradient.norm() for gradient in gradients])
    assert (flow.norms <= flow.bound * (1 + 1e-12)).all()


@pytest.mark.parametrize(("nonlinearity", "slope"), [("relu", 1), ("tanh", 1), ("sigmoid", 0.25)])
def test_the_bound_is_reached_where_the_slope_is_largest(nonlinearity, slope):
    state = torch.full((1, 2), 0.5 * (nonlinearity == "sigmoid")).double()
    flow = fastlm.gradient_flow(scaled_identity(1.5, nonlinearity), torch.zeros(6, 1).double(), state=state)
    assert_close(flow.bound / flow.norms[0], [(1.5 * slope) ** d for d in range(6)])
    assert_close(flow.norms, flow.bound)


@pytest.mark.parametrize(
    ("gain", "verdict"),
    [(0.0, "vanishes"), (1e-20, "vanishes"), (0.9, "vanishes"), (0.97, "holds"), (1.1, "explodes")],
)
def test_rate_and_verdict(gain, verdict):
    flow = fastlm.gradient_flow(scaled_identity(gain), torch.zeros(14, 1).double())
    assert (flow.rate, flow.verdict) == (pytest.approx(gain, rel=1e-9, abs=0), verdict)
    assert verdict in str(flow)


def test_a_gradient_that_overflows_explodes():
    flow = fastlm.gradient_flow(scaled_identity(1e30, "tanh"), torch.zeros(14, 1).double())
    assert (flow.norms[-1], flow.rate, flow.verdict) == (math.inf, pytest.approx(1e30), "explodes")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "proj_size": 2, "dropout": 0.5}),
        (nn.GRU, {"bias": False}),
        (LSTM, {"norm": "layer", "cell_clip": 0.2, "recurrent_dropout": 0.5}),
        (GRU, {"num_layers": 3, "residual": True}),
        (RNN, {"norm": "batch", "nonlinearity": "sigmoid"}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*batch normalisation")
def test_each_distance_equals_backward_through_the_rest_of_the_sequence(kind, options):
    layer, x = kind(3, 4, **options).double(), torch.randn(5, 3, 3).double()
    flow, expected = fastlm.gradient_flow(layer, x, squares), []
    layer.train(options.get("norm") == "batch")
    for cut in range(4, 0, -1):
        state = tree_map(lambda part: part.detach().requires_grad_(), layer(x[:cut])[1])
        gradients = torch.autograd.grad(squares(layer(x[cut:], state)[0][-1], 4).sum(), tree_leaves(state))
        expected.append(torch.cat([gradient.flatten() for gradient in gradients]).norm())
    assert_close(flow.norms[1:], expected)
    assert flow.bound is None


@pytest.mark.parametrize("norm", [None, "layer", "batch"])
@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.filterwarnings("ignore:.*batch normalisation")
def test_the_loss_sees_the_layers_own_output(norm, step):
    layer = LSTM(6, 3, 2, batch_first=True, bidirectional=True, residual=True, norm=norm).double()
    x, state = torch.randn(3, 6, 6).double(), tuple(torch.randn(2, 4, 3, 3).double())
    options, seen = {"lengths": [3, 5, 0], "reset": torch.rand(3, 6) < 0.3}, []
    x[0, 3:] = math.nan
    fastlm.gradient_flow(layer, x, lambda y, i: seen.append((y, i)) or y, step=step, state=state, **options)
    [(output, index)] = seen
    assert_close(output, layer(x, state, **options)[0][:, index])
    assert index == step


def test_no_gradient_crosses_a_reset():
    flow = fastlm.gradient_flow(GRU(2, 3), torch.randn(6, 2), reset=torch.arange(6) == 3)
    assert (flow.norms > 0).tolist() == [True] * 3 + [False] * 3


def test_any_module_with_a_state_can_be_measured():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(9, 3), LSTM(3, 4, batch_first=True)

        def forward(self, ids, state):
            output, inner = self.lstm(self.embedding(ids), state and state["lstm"])
            return output, {"lstm": inner, "last": ids}

    model, ids = Model().double(), torch.randint(9, (2, 7))
    expected = fastlm.gradient_flow(model.lstm, model.embedding(ids), squares)
    assert_close(fastlm.gradient_flow(model, ids, squares, batch_first=True).norms, expected.norms)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.filterwarnings("ignore:.*batch normalisation")
def test_the_layer_is_left_as_it_was(wrapped, mode):
    class Subclass(RNN):
        def forward(self, x, state):
            return super().forward(x, state)

    layer = (Subclass if wrapped else RNN)(2, 3, 2, norm="batch", dropout=0.5)
    x, before, random = torch.randn(5, 4, 2), copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    with mode():
        fastlm.gradient_flow(layer, x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in layer.parameters())
    assert all(module.training for module in layer.modules())
    assert torch.equal(torch.get_rng_state(), random)


def test_weight_norm_is_seen():
    layer, x = nn.RNN(2, 3).double(), torch.randn(5, 2).double()
    expected = fastlm.gradient_flow(layer, x)
    flow = fastlm.gradient_flow(nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0"), x)
    assert_close(torch.stack([flow.norms, flow.bound]), torch.stack([expected.norms, expected.bound]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"inputs": [1.0]}, TypeError, "must be a tensor"),
        ({"inputs": torch.ones(0, 1, 2)}, ValueError, "no sequence"),
        ({"inputs": torch.ones(4, 1, 2).long()}, ValueError, "must be floats"),
        ({"inputs": torch.ones(4, 1, 5)}, ValueError, "of size 2"),
        ({"inputs": torch.full((4, 1, 2), math.nan)}, ValueError, "not finite"),
        ({"step": 4}, ValueError, "step 4 of 4"),
        ({"step": 1}, ValueError, "two steps before"),
        ({"lengths": [5]}, ValueError, "lengths must be"),
        ({"lengths": [3]}, ValueError, "no row reaches step 3"),
        ({"reset": torch.ones(4).bool()}, ValueError, "reset must have shape"),
        ({"state": torch.ones(2, 1, 3)}, ValueError, "first axis"),
        ({"loss": lambda output, step: 1.0}, TypeError, "loss must return"),
        ({"loss": lambda output, step: 0 * output}, ValueError, "no flow"),
        ({"layer": nn.GRUCell(2, 3)}, TypeError, "a cell"),
        ({"layer": lambda x, state: x}, TypeError, r"\(output, state\)"),
        ({"layer": lambda x, state: (x, None)}, ValueError, "state of floating-point"),
        ({"layer": lambda x, state: (x, x), "lengths": [4]}, ValueError, "apply only"),
        ({"layer": nn.Sequential(nn.GRU(2, 3, bidirectional=True))}, ValueError, "bidirectional"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fastlm.gradient_flow(**{"layer": GRU(2, 3), "inputs": torch.ones(4, 1, 2)} | arguments)
