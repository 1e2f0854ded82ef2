import copy
import math

import pytest
import torch

import fastlm
from tests.accuracy import assert_within_rule, each_dtype, randn


def train(optimizer_class, start, grads, limit=None, **options):
    parameters = [torch.nn.Parameter(x.clone()) for x in start]
    groups = [{"params": parameters[:1], "weight_decay": 0.0}, {"params": parameters[1:], "lr": 0.02}]
    ours = optimizer_class is fastlm.optim.AdamW
    optimizer = optimizer_class(
        groups, lr=0.01, eps=1e-3, **options, **({"max_grad_norm": limit} if ours else {})
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in grads:
        for parameter, grad in zip(parameters, step, strict=True):
            parameter.grad = grad.to(parameter.dtype, copy=True)
        if limit and not ours:
            torch.nn.utils.clip_grad_norm_(parameters, limit)
        optimizer.step()
        scheduler.step()
    return [x.detach() for x in parameters]


@each_dtype
@pytest.mark.parametrize(
    "options", [{}, {"limit": 20.0, "amsgrad": True, "maximize": True}], ids=["plain", "all"]
)
def test_follows_pytorch(target, dtype, options):
    shapes = [(7, 5), (), 1001 if target.interpreted else 70001]
    start, *grads = (randn(target, dtype, *shapes) for _ in range(4))
    exact = train(torch.optim.AdamW, [x.double() for x in start], grads, **options)
    ours, peer = (train(kind, start, grads, **options) for kind in (fastlm.optim.AdamW, torch.optim.AdamW))
    for triple in zip(ours, exact, peer, strict=True):
        assert_within_rule(*triple)


def test_permuted_and_complex_parameters():
    start = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(3, dtype=torch.cfloat),
    ]
    grads = [[torch.randn(x.shape, dtype=x.dtype) for x in start] for _ in range(2)]
    torch.testing.assert_close(
        train(fastlm.optim.AdamW, start, grads), train(torch.optim.AdamW, start, grads)
    )


def stepped(optimizer_class, device="cpu", **options):
    parameter = torch.nn.Parameter(torch.ones(5, device=device))
    parameter.grad = torch.arange(5.0, device=device)
    optimizer = optimizer_class([parameter], **options)
    optimizer.step()
    return parameter, optimizer


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_non_finite_step_changes_nothing(target, value):
    parameter, optimizer = stepped(fastlm.optim.AdamW, target.device, max_grad_norm=1.0)
    before = copy.deepcopy([parameter.data, optimizer.state[parameter]])
    parameter.grad[2] = value
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    torch.testing.assert_close([parameter.data, optimizer.state[parameter]], before, rtol=0, atol=0)


@pytest.mark.parametrize("first", [fastlm.optim.AdamW, torch.optim.AdamW])
def test_state_dicts_are_interchangeable(first):
    parameter, optimizer = stepped(first, lr=0.1)
    twin = copy.deepcopy(parameter)
    twin.grad = parameter.grad = -parameter.grad
    other = (torch.optim.AdamW if first is fastlm.optim.AdamW else fastlm.optim.AdamW)([twin])
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    other.step()
    torch.testing.assert_close(twin, parameter)


def test_state_of_another_shape_is_refused():
    parameter, optimizer = stepped(fastlm.optim.AdamW)
    optimizer.state[parameter]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="optimizer state"):
        optimizer.step()


def test_copies_keep_the_limit():
    assert copy.deepcopy(stepped(fastlm.optim.AdamW, max_grad_norm=2.0)[1]).max_grad_norm == 2.0


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(unscale_first):
    expected, _ = stepped(fastlm.optim.AdamW, eps=1.0, max_grad_norm=2.0)
    parameter = torch.nn.Parameter(torch.ones(5))
    optimizer, scaler = (
        fastlm.optim.AdamW([parameter], eps=1.0, max_grad_norm=2.0),
        torch.amp.GradScaler("cpu"),
    )
    for slopes in (torch.full((5,), 1e38), torch.arange(5.0)):  # the first overflows once scaled
        optimizer.zero_grad()
        scaler.scale((parameter * slopes).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(parameter, expected)
    assert optimizer.grad_norm.item() == pytest.approx(30**0.5)


def test_a_zero_gradient_without_memory():
    parameter = torch.ones(3, requires_grad=True)
    (parameter.grad,) = torch.autograd.grad(parameter.sgn().sum(), parameter)
    assert fastlm.clip_grad_norm_(parameter, 1.0) == 0
    fastlm.optim.AdamW([parameter], lr=0.5, weight_decay=1.0, max_grad_norm=1.0).step()
    assert parameter.tolist() == [0.5] * 3
