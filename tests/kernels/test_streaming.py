"""Each way through the kernels that stream over matrices and over tables of tensors."""

import math

import pytest
import torch

import fastlm
from fastlm.kernels import adamw, clip, cross_entropy
from fastlm.kernels import dropout as dropout_kernel
from fastlm.ops.gelu import bias_gelu
from fastlm.ops.layer_norm import add_layer_norm, layer_norm
from fastlm.reference import adamw as reference_adamw
from fastlm.reference import clip as reference_clip
from fastlm.reference.dropout import dropout as reference_dropout
from fastlm.spec import AdamWSettings
from tests.kernels.agreement import DEVICE, assert_agrees, randn


def scalar(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, device=DEVICE)


def flat_tensors(dtype=torch.float32):
    """Empty ones first, between and last; two chunks with a rest; a whole block; an unaligned one."""
    aligned = [randn(length, dtype=dtype) for length in (0, 17500, 0, 0, 1024, 1)]
    return [*aligned, randn(1100, dtype=dtype)[1:], randn(0, dtype=dtype)]


@pytest.mark.parametrize("shape", [(130, 1), (9, 259), (0, 4), (4, 0)])
@pytest.mark.parametrize("p", [1 / 65536, 0.4, 1])
def test_dropout_is_the_reference_bit_for_bit(shape, p):
    x, out, seed = randn(*shape), randn(*shape), scalar(0x3FFF_1234_F765_4321, torch.int64)
    dropout_kernel.forward(x, out, p, seed)
    assert torch.equal(out, reference_dropout(x, p, seed))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("shape", [(75, 260), (0, 5)])
def test_gelu_sums_its_bias_gradient_over_groups_and_turns(shape, approximate):
    assert_agrees(lambda *x: bias_gelu(*x, approximate), 3 * randn(*shape), randn(shape[1]))


@pytest.mark.parametrize("shape", [(70, 3), (18, 600), (5, 4100), (0, 5)])
def test_layer_norm_with_many_rows_one_row_or_part_of_a_row_in_a_tile(shape):
    inputs = (randn(*shape, dtype=torch.float16), randn(*shape), randn(shape[1]), randn(shape[1]))
    assert_agrees(lambda *x: add_layer_norm(*x, 1e-5, 0.3), *inputs)
    assert_agrees(lambda x: layer_norm(x, None, None, 1e-2), randn(*shape))


@pytest.mark.parametrize("width", [600, 4100])
def test_layer_norm_of_a_constant_row_is_zero(width):
    with fastlm.backend("triton"):
        assert layer_norm(torch.full((1, width), 3.3, device=DEVICE), None, None, 1e-12).abs().max() < 1e-6


@pytest.mark.parametrize("vocabulary", [3, 512, 1100])
def test_cross_entropy_with_a_tail_whole_blocks_or_both(vocabulary):
    buffer = randn(3, vocabulary + 5) - 20
    logits, padding = buffer[:, :vocabulary], buffer[:, vocabulary:].clone()
    logits[0, 1:] = -math.inf
    labels, losses = scalar([0, 1, vocabulary - 1], torch.int64), randn(3)
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, labels, reduction="none")
    expected.sum().backward()
    cross_entropy.rows(logits, labels, losses, True)
    torch.testing.assert_close((losses, logits), (expected.float(), exact.grad.float()))
    assert torch.equal(buffer[:, vocabulary:], padding)


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("outlier", [1e-30, -1e30, math.inf, math.nan])
def test_norm(norm_type, outlier):
    tensors, out = [x * 1e-30 for x in flat_tensors()], scalar(-1)
    tensors[1][5] = outlier
    clip.norm(tensors, norm_type, out)
    expected = reference_clip.norm(tensors, norm_type)
    torch.testing.assert_close(out, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_norm_of_nothing_is_zero():
    clip.norm([randn(0)], 2, out := scalar(-1))
    assert out == 0


@pytest.mark.parametrize(("factor", "applied"), [(0.25, 0.25), (2, 1), (math.nan, 1)])
def test_scale(factor, applied):
    tensors = flat_tensors(torch.float16)
    expected = [x * applied for x in tensors]
    clip.scale_(tensors, scalar(factor))
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("moments", "beta1", "factor"), [(2, 0.9, 0.5), (3, 0, -1), (2, 0.9, math.nan)])
def test_adamw(moments, beta1, factor):
    counts = [scalar(7 * x, torch.float32) for x in range(8)]
    rows = [
        flat_tensors(),
        flat_tensors(),
        counts,
        *([x.abs() for x in flat_tensors()] for _ in range(moments)),
    ]
    slots = list(zip(*rows, strict=True))
    expected = [tuple(x.clone() for x in slot) for slot in slots]
    settings = AdamWSettings(0.1, beta1, 0.999, 1e-8, 0.1)
    adamw.step(slots, scalar(factor), settings)
    reference_adamw.step(expected, scalar(factor), settings)
    torch.testing.assert_close(slots, expected, rtol=1e-6, atol=1e-6)
