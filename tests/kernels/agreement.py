"""Compares an op on the Triton backend with the reference in float64."""

import torch

import fastlm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def _results(backend, op, inputs):
    """The op's outputs, then its gradients for upstream gradients that every dtype holds exactly."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with fastlm.backend(backend):
        outputs = op(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream = [randn(*y.shape, dtype=torch.bfloat16).to(y.dtype) for y in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


def assert_agrees(op, *inputs):
    """A wrong tile or mask errs by a value's whole size; the accuracy rule itself is tested with the ops."""
    ulps = max(2 * torch.finfo(x.dtype).eps for x in inputs) + 32 * torch.finfo(torch.float32).eps
    exact = _results("reference", op, [x.double() for x in inputs])
    for actual, expected in zip(_results("triton", op, inputs), exact, strict=True):
        size = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=ulps * size)
