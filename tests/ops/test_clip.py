import math

import pytest
import torch

import fastlm
from tests.accuracy import assert_within_rule, each_dtype, randn


def holding(*grads):
    parameters = [
        torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)) for grad in grads
    ]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


def exact_norm(grads, norm_type=2.0):
    flat = [grad.to_dense().flatten().abs().double().cpu() for grad in grads]
    return torch.linalg.vector_norm(torch.cat(flat), norm_type).item()


@each_dtype
@pytest.mark.parametrize("norm_type", [2.0, 1.0, math.inf])
def test_accuracy(target, dtype, norm_type):
    grads = randn(target, dtype, (3, 5), 1, (), 0, 9001 if target.interpreted else 130001)
    grads[-1] = grads[-1][1:]  # not aligned to a vector
    expected = exact_norm(grads, norm_type)
    exact = [grad.double() * (0.5 / (expected + 1e-6)) for grad in grads]
    norm = fastlm.clip_grad_norm_(holding(*grads), 0.5, norm_type)
    assert norm.item() == pytest.approx(expected, rel=3e-7)
    for grad, scaled in zip(grads, exact, strict=True):
        assert_within_rule(grad, scaled, scaled.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "count", "value"),
    [(torch.float16, 4, 60000.0), (torch.float32, 100, 1e20), (torch.float32, 100, 1e-25)],
)
def test_no_overflow_or_underflow(target, dtype, count, value):
    grad = torch.full((count,), value, dtype=dtype, device=target.device)
    norm = fastlm.clip_grad_norm_(holding(grad), 1.0)
    assert norm.item() == pytest.approx(value * count**0.5, rel=1e-6, abs=0)
    assert exact_norm([grad]) == pytest.approx(min(1.0, norm.item()), rel=1e-6, abs=0)


def test_norm_of_an_embedding_table():
    grad = torch.randn(50257, 768, device="cuda" if torch.cuda.is_available() else "cpu")
    expected = math.hypot(*(exact_norm([part]) for part in grad.split(4096)))
    assert fastlm.clip_grad_norm_(holding(grad), math.inf).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("ignore:fastlm is using")
@pytest.mark.parametrize("norm_type", [2.0, 3.5])
def test_mixed_gradients_have_one_norm(backend, norm_type):
    repeated = torch.sparse_coo_tensor([[1, 1, 3]], torch.randn(3, 2), (5, 2), check_invariants=True)
    grads = [
        torch.randn(4),
        torch.randn(3).half(),
        repeated,
        torch.randn(3, 4).t(),
        torch.randn(2, dtype=torch.cfloat),
    ]
    grads = [grad.to(backend) for grad in grads] + [torch.randn(9, device=backend)[::2]]
    expected = exact_norm(grads, norm_type)
    parameters = [*holding(*grads), torch.nn.Parameter(torch.ones(2))]
    norm = fastlm.clip_grad_norm_(iter(parameters + parameters[:3]), 1.0, norm_type)
    assert norm.item() == pytest.approx(expected, rel=1e-6)
    assert exact_norm(grads, norm_type) == pytest.approx(1.0, rel=1e-3)


def test_no_gradients():
    assert fastlm.clip_grad_norm_([], 1.0).item() == 0


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
@pytest.mark.parametrize("value", [0.5, math.inf, math.nan])
def test_gradients_within_the_limit_or_not_finite_are_left_alone(target, value, norm_type):
    grad = torch.tensor([0.25, value, 0.125], device=target.device)
    before = grad.clone()
    norm = fastlm.clip_grad_norm_(holding(grad, torch.zeros_like(grad)), 1.0, norm_type)
    torch.testing.assert_close(norm, torch.linalg.vector_norm(before, norm_type), equal_nan=True)
    torch.testing.assert_close(grad, before, rtol=0, atol=0, equal_nan=True)


def test_scaling_is_seen_by_autograd():
    grad = torch.ones(4)
    fastlm.clip_grad_norm_(holding(grad), 5.0)
    assert grad._version == 0
    fastlm.clip_grad_norm_(holding(grad), 1.0)
    assert grad._version == 1


def test_errors():
    for limit in (-1.0, math.nan):
        with pytest.raises(ValueError, match="max_norm"):
            fastlm.clip_grad_norm_([], limit)
    with pytest.raises(RuntimeError, match="non-finite"):
        fastlm.clip_grad_norm_(holding(torch.tensor([math.inf])), 1.0, error_if_nonfinite=True)
