"""What the attention and streaming kernels compile to, for GPUs that need not be present."""

import math

import pytest
import torch

import fastlm
from fastlm.kernels.launch import CHIPS
from fastlm.ops.attention import packed_self_attention
from fastlm.ops.dropout import dropout
from fastlm.ops.gelu import bias_gelu
from fastlm.ops.layer_norm import add_layer_norm, layer_norm
from tests.kernels.offline import compile_launches

BF16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
# These touch a few numbers for each program of a larger kernel.
SMALL = {"_count_step", "_total_norm", "merge_splits"}
each_chip = pytest.mark.parametrize("chip", CHIPS)


def leaf(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(x) for x in outputs])


def packed_attention(lengths, causal=True, p=0.1):
    for length in lengths:
        offsets = torch.tensor([0, length, 2 * length])
        backward(packed_self_attention(leaf(2 * length, 3, 4, 64), offsets, causal=causal, dropout=p))


def padded_attention(lengths, dim, dtype, precision="ieee", masked=True):
    """With `masked`, every option is on, which takes the most registers and shared memory."""
    torch.backends.cuda.matmul.fp32_precision = precision
    for length in lengths:
        options = {"key_mask": torch.ones(2, length, dtype=torch.bool), "causal": True, "dropout": 0.1}
        inputs = (leaf(2, 4, length, dim, dtype=dtype) for _ in range(3))
        backward(fastlm.attention(*inputs, **options if masked else {}))


def decoding():
    q, kv = torch.zeros(1, 4, 1, 64, dtype=BF16), torch.zeros(1, 4, 1024, 64, dtype=BF16)
    fastlm.attention(q, kv, kv, key_mask=torch.ones(1, 1024, dtype=torch.bool))


def row_ops(width, dtype, rows=64):
    x, residual, weight = (
        leaf(rows, width, dtype=dtype),
        leaf(rows, width, dtype=FLOAT32),
        leaf(width, dtype=FLOAT32),
    )
    backward(*add_layer_norm(x, residual, weight, weight, 1e-5, 0.1))
    backward(bias_gelu(x, weight, "tanh"), dropout(x, 0.1))


def loss(vocabulary, dtype):
    hidden, weight = leaf(2, 16, dtype=dtype), leaf(vocabulary, 16, dtype=dtype)
    fastlm.linear_cross_entropy(hidden, weight, torch.tensor([0, 0]))


def update(dtype, norm_type=2, amsgrad=False):
    parameter = leaf(100, dtype=dtype)
    parameter.grad = torch.zeros_like(parameter)
    fastlm.clip_grad_norm_(parameter, 1, norm_type)
    fastlm.optim.AdamW([parameter], amsgrad=amsgrad).step()


def gpt2_streams():
    row_ops(768, BF16)
    loss(50257, BF16)
    update(FLOAT32)


def every_stream():
    gpt2_streams()
    for width in (16, 128, 2048, 4096, 8192):
        row_ops(width, BF16)
    for dtype in (FLOAT16, FLOAT32):
        x = leaf(64, 768, dtype=dtype)
        backward(layer_norm(x, None, None, 1e-5), bias_gelu(x, None, "none"))
    for vocabulary, dtype in [(1000, FLOAT16), (8000, BF16), (16000, BF16), (30522, BF16), (50257, FLOAT32)]:
        loss(vocabulary, dtype)
    update(BF16, math.inf, amsgrad=True)
    update(FLOAT16, 1)


def assert_sound(kernels, products=False):
    checks = {
        "overflows shared memory": lambda x: not x.fits,
        "spills in a loop": lambda x: x.loop_spills,
        "has only narrow loads": lambda x: x.name not in SMALL and not x.has_wide_loads,
        "misses the tensor cores": lambda x: products and x.name not in SMALL and not x.uses_tensor_cores,
    }
    assert kernels
    if faults := [f"{x} {fault}" for x in kernels for fault, found in checks.items() if found(x)]:
        pytest.fail("\n".join(faults), pytrace=False)


def test_training_attention():
    kernels = compile_launches(packed_attention, [80, 90], [64, 1024])
    assert_sound(kernels, products=True)
    assert len(kernels) == 2 * 5  # short: forward and backward; long: forward and two backward kernels


def test_decoding_attention():
    kernels = compile_launches(decoding, [80, 90])
    assert_sound(kernels, products=True)
    assert [x.name for x in kernels] == 2 * ["attend", "merge_splits"]


def test_streaming_kernels():
    assert_sound(compile_launches(gpt2_streams, [80, 90]))


def changing_sizes():
    packed_attention([65, 128, 129, 333, 1024])
    for rows in (1, 16, 17):
        row_ops(768, BF16, rows)


def test_batch_and_length_compile_nothing_new():
    names = [x.name for x in compile_launches(changing_sizes, [90])]
    assert len(names) == len(set(names)) + 1  # key_gradients has a form for short sequences


@pytest.mark.exhaustive
@each_chip
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_half_precision_tile(chip, dim):
    assert_sound(compile_launches(padded_attention, [chip], [64, 1024], dim, BF16), products=True)


@pytest.mark.exhaustive
@each_chip
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_float32_tile(chip, dim):
    assert_sound(compile_launches(padded_attention, [chip], [1024], dim, FLOAT32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tf32_fits_the_smallest_shared_memory(dim):
    assert_sound(compile_launches(padded_attention, [86], [1024], dim, FLOAT32, "tf32"), products=True)


@pytest.mark.exhaustive
def test_narrow_float16_heads_without_options():
    kernels = compile_launches(padded_attention, [90], [128, 1024], 32, FLOAT16, "ieee", False)
    assert_sound(kernels, products=True)


@pytest.mark.exhaustive
@each_chip
def test_every_streaming_tile(chip):
    assert_sound(compile_launches(every_stream, [chip]))


def sizes_of_one():
    padded_attention([1], 1, FLOAT16)
    row_ops(1, FLOAT16, rows=1)
    loss(1, FLOAT16)


@pytest.mark.exhaustive
def test_sizes_and_strides_of_one():
    """The compiler turns an argument of 1 into a constant, which the interpreter does not."""
    assert all(x.fits for x in compile_launches(sizes_of_one, [90]))
