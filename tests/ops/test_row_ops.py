"""Layer norm, GELU, dropout and linear."""

import pytest
import torch
import torch.nn.functional as F

import fastlm
from fastlm.ops.dropout import dropout
from fastlm.ops.gelu import bias_gelu
from fastlm.ops.layer_norm import add_layer_norm, layer_norm
from fastlm.ops.linear import linear
from tests.accuracy import assert_accurate, each_dtype, randn


def rows_for(target):
    return 5 if target.interpreted else 131


@each_dtype
@pytest.mark.parametrize("width", [3, 203])
def test_layer_norm(target, dtype, width):
    x, weight, bias = randn(target, dtype, (2, rows_for(target), width), width, width)
    peer = lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias)  # noqa: E731
    assert_accurate(lambda *inputs: layer_norm(*inputs, 1e-5), [x + 3, weight, bias], peer)
    assert_accurate(lambda x: layer_norm(x, None, None, 1e-5), [x], lambda x: peer(x, None, None))


@each_dtype
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_add_layer_norm(target, dtype, p):
    inputs = randn(target, dtype, (rows_for(target), 203), (rows_for(target), 203), 203, 203)
    assert_accurate(lambda *x: add_layer_norm(*x, 1e-5, p), inputs)


def test_add_layer_norm_keeps_a_wider_residual(target):
    x, residual, weight = randn(target, torch.float32, (5, 40), (5, 40), 40)
    assert_accurate(lambda *inputs: add_layer_norm(*inputs, None, 1e-5), [x.half(), residual, weight])
    assert add_layer_norm(x.half(), residual, weight, None, 1e-5)[1].dtype == torch.float32


@each_dtype
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_bias_gelu(target, dtype, approximate):
    x, bias = randn(target, dtype, (rows_for(target), 203), 203)
    assert_accurate(lambda *inputs: bias_gelu(*inputs, approximate), [x * 3, bias])
    extremes = torch.tensor([-1e4, -30, 0, 30, 1e4, torch.nan]).to(x)
    torch.testing.assert_close(bias_gelu(extremes, None, approximate), extremes.clamp(min=0), equal_nan=True)


@each_dtype
def test_dropout_mask_is_the_same_on_every_backend(target, dtype):
    (x,) = randn(target, dtype, (3, rows_for(target), 77))
    assert_accurate(lambda x: dropout(x, 0.3), [x])
    assert not dropout(x, 1.0).any()


def test_dropout_mask_looks_random():
    kept = (dropout(torch.ones(2000, 1000), 0.1) > 0).double()
    assert kept.mean().item() == pytest.approx(0.9, abs=1e-3)
    centred = (kept - 0.9) / 0.3
    other = ((dropout(torch.ones(2000, 1000), 0.1) > 0).double() - 0.9) / 0.3
    for neighbour in (centred.roll(1, 0), centred.roll(1, 1), centred.roll(2, 1), other):
        assert abs((centred * neighbour).mean()) < 3e-3
    for axis in (0, 1):
        assert (centred.sum(axis) / kept.shape[axis] ** 0.5).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_survives_and_rounds_like_pytorch(target, dtype):
    target.skip_if_slow()
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=target.device).view(dtype)
    holder = torch.nn.Parameter(torch.zeros_like(values))
    holder.grad = values.nan_to_num(0, 0, 0)
    before = holder.grad.clone()
    norm = fastlm.clip_grad_norm_(holder, 0.7 * before.max().item(), torch.inf)
    factor = 0.7 * norm.item() / (norm.item() + 1e-6)
    assert torch.equal(holder.grad, (before.float() * factor).to(dtype))


@each_dtype
@pytest.mark.parametrize(
    ("rows", "depth", "cols"), [(1, 300, 70), (4, 9, 5), (11, 257, 129), (50, 801, 403), (0, 3, 2), (3, 0, 2)]
)
def test_linear(target, dtype, rows, depth, cols):
    if target.name in ("reference", "triton"):
        pytest.skip("this is PyTorch's own product")
    x, weight, bias = randn(target, dtype, (rows, depth), (cols, depth), cols)
    assert_accurate(linear, [x, weight, bias])
    assert_accurate(
        lambda x, weight: linear(x.t(), weight.t()), [x.t().contiguous(), weight.t().contiguous()]
    )


def test_linear_beyond_one_block():
    x, weight = torch.randn(4200, 8), torch.randn(8300, 8)
    torch.testing.assert_close(linear(x, weight), x @ weight.t())


def test_linear_takes_sparse_and_complex_tensors():
    weight = torch.randn(3, 4)
    torch.testing.assert_close(linear(torch.eye(4).to_sparse(), weight), weight.T)
    torch.testing.assert_close(linear(torch.eye(4) * 1j, weight * 1j), -weight.T.cfloat())
