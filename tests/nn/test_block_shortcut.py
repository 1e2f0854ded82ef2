import pytest
import torch

import fastlm
from fastlm.nn import block_shortcut
from fastlm.nn.cache import KVCache
from fastlm.nn.int8 import Int8Linear
from fastlm.nn.packing import Packing
from fastlm.nn.transformer import Stream

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])


@pytest.fixture
def shortcuts(monkeypatch):
    """Whether each attempt took the shortcut."""
    taken = []

    def recording(*arguments):
        results = block_shortcut.try_block(*arguments)
        taken.append(results is not None)
        return results

    monkeypatch.setattr(fastlm.nn.transformer, "try_block", recording)
    return taken


def block_of(**options):
    block = fastlm.nn.TransformerBlock(42, 3, 75, **options).eval().requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.3)
    return block


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("numbers", [torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize("options", [{"activation": "gelu_tanh", "scale": 0.1}, {"bias": False}])
def test_equals_the_layers_called_one_by_one(shortcuts, norm_first, numbers, options):
    dtype = torch.float32 if numbers == torch.int8 else numbers
    block = block_of(norm_first=norm_first, causal=True, dtype=dtype, **options)
    for name in ("qkv", "attention_out", "up", "down") if numbers == torch.int8 else ():
        setattr(block, name, Int8Linear(getattr(block, name).weight, getattr(block, name).bias))
    x = torch.randn(3, 6, 42, dtype=dtype)

    def run():
        cache, packing = KVCache(6), Packing(3, 5, MASK, x.device)
        block(x[:, :5], MASK, cache)
        twice = block(block(Stream(packing.pack(x[:, :5])), packing), packing).sum()
        return twice, block(x[:, 5:], None, cache), cache.length

    expected = run()
    with torch.no_grad():
        found = run()
    assert shortcuts == [False, True, True, True]
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 if numbers == torch.int8 else 1e-5)


@torch.no_grad()
def test_hooked_and_replaced_layers_are_still_called(shortcuts):
    block, x = block_of(), torch.randn(3, 5, 42)
    plain = block(x)
    with block.up.register_forward_hook(lambda module, inputs, output: output * 0):
        assert not torch.allclose(block(x), plain)
    block.down = torch.nn.Sequential(block.down, torch.nn.Tanh())
    assert not torch.allclose(block(x), plain)
    assert shortcuts == [True, False, False]


@torch.no_grad()
def test_a_weight_of_the_wrong_shape_gets_a_clear_error():
    block = block_of()
    block.down.weight.data = torch.ones(42, 3)
    with pytest.raises(ValueError, match="weight must have shape"):
        block(torch.randn(3, 5, 42))
