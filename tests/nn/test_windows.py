import pytest
import torch

import fastlm


def saved_bytes(layer, x, **options):
    """What autograd holds after a forward pass, besides the input and the parameters."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output, _ = layer(x, **options)
    for tensor in (x, *layer.parameters()):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()), output


def test_recompute_keeps_little_and_gives_the_same_gradients():
    layer, x = fastlm.nn.LSTM(4, 8), torch.randn(100_000, 1, 4)
    full, expected = saved_bytes(layer, x)
    layer.recompute = True
    kept, output = saved_bytes(layer, x)
    assert kept < full / 100
    grads = [torch.autograd.grad(y.mean(), list(layer.parameters())) for y in (output, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-6)


def test_inference_saves_nothing():
    with torch.no_grad():
        assert saved_bytes(fastlm.nn.LSTM(4, 8), torch.randn(10, 2, 4))[0] == 0


@pytest.mark.parametrize("kind", [fastlm.nn.LSTM, fastlm.nn.GRU])
def test_truncated_bptt_carries_state_but_no_gradient(kind):
    layer, x = kind(3, 4), torch.randn(7, 2, 3, requires_grad=True)
    outputs = [output for output, _ in fastlm.nn.truncated_bptt(layer, x.split(3))]
    torch.testing.assert_close(torch.cat(outputs), layer(x)[0])
    outputs[1].sum().backward()
    assert x.grad.abs().sum((1, 2)).bool().tolist() == [False] * 3 + [True] * 3 + [False]
