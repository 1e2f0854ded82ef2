"""The accuracy rule: against the reference in float64, an op's error is at most twice that of PyTorch's own
op in the same dtype, plus a few ulps. It holds for outputs and gradients alike."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastlm

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ULPS = 4


def each_dtype(test):
    return pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))(test)


class Target(NamedTuple):
    name: str
    device: torch.device

    @property
    def interpreted(self):
        return self.name == "triton" and self.device.type == "cpu"

    def require(self, dtype):
        if self.name == "triton" and dtype == torch.float64:
            pytest.skip("float64 falls back to the reference on a GPU")
        if self.interpreted and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

    def skip_if_slow(self):
        if self.interpreted or self.name == "reference":
            pytest.skip("too large for a Python loop")


def results_of(function, inputs, seed=1):
    """The outputs of function(*inputs), then the gradients of its floating-point inputs."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(seed)
    outputs = [y for y in tree_leaves(function(*inputs)) if y.is_floating_point()]
    generator = torch.Generator().manual_seed(seed)
    # Exact in every dtype, so that all contenders get the same upstream gradient.
    upstream = [(torch.randint(-64, 65, y.shape, generator=generator) / 64).to(y) for y in outputs]
    leaves = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [y.detach() for y in outputs] + list(grads)


def assert_within_rule(ours, exact, peer, label=""):
    assert ours.shape == exact.shape, label
    if exact.numel():
        error, peer_error = ((x.double() - exact).abs().max().item() for x in (ours, peer))
        # In float64 the yardstick rounds as much as we do, and has no error against itself to go by.
        ulps = 256 if ours.dtype == torch.float64 else ULPS
        allowed = 2 * peer_error + ulps * torch.finfo(ours.dtype).eps * exact.abs().max().item()
        assert error <= allowed, f"{label}: error {error:.3g}, against PyTorch's {peer_error:.3g}"


def assert_accurate(function, inputs, peer=None):
    """Without `peer`, the yardstick is the reference in the inputs' dtype."""
    originals = [x.clone() for x in inputs]
    ours = results_of(function, inputs)
    torch.testing.assert_close(inputs, originals, rtol=0, atol=0, equal_nan=True)
    with fastlm.backend("reference"):
        exact = results_of(function, [x.double() if x.is_floating_point() else x for x in inputs])
        yardstick = results_of(peer or function, inputs)
    for index, triple in enumerate(zip(ours, exact, yardstick, strict=True)):
        assert_within_rule(*triple, label=f"result {index}")


def randn(target, dtype, *shapes):
    target.require(dtype)
    return [torch.randn(shape).to(target.device, dtype) for shape in shapes]
