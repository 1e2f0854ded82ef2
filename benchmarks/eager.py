"""The peers that PyTorch does not ship, as its users write them. Nothing here calls fastlm's ops."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlm.models.elmo import ELMo

State = tuple[Tensor, Tensor]


def _lstm_gates(gates: Tensor, c: Tensor, cell_clip: float | None = None) -> State:
    i, f, g, o = gates.chunk(4, -1)
    c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
    c = c if cell_clip is None else c.clamp(-cell_clip, cell_clip)
    return o.sigmoid() * c.tanh(), c


def _unroll(step: Callable[..., State], state: State, *sequences: Tensor) -> Tensor:
    outputs = []
    for inputs in zip(*(x.unbind() for x in sequences), strict=True):
        state = step(*inputs, *state)
        outputs.append(state[0])
    return torch.stack(outputs)


def layer_norm_lstm(weights: nn.Module, x: Tensor) -> Tensor:
    """The input's product and its norm are taken out of the loop."""
    size = weights.gain_ih_l0.shape

    def step(from_input: Tensor, h: Tensor, c: Tensor) -> State:
        from_state = F.layer_norm(
            F.linear(h, weights.weight_hh_l0), size, weights.gain_hh_l0, weights.bias_hh_l0
        )
        return _lstm_gates(from_input + from_state, c)

    zeros = x.new_zeros(x.shape[1], weights.hidden_size)
    inputs = F.layer_norm(F.linear(x, weights.weight_ih_l0), size, weights.gain_ih_l0, weights.bias_ih_l0)
    return _unroll(step, (zeros, zeros), inputs)


def resetting_lstm(weights: nn.Module, x: Tensor, reset: Tensor) -> Tensor:
    """The input's product is taken out of the loop."""

    def step(from_input: Tensor, keep: Tensor, h: Tensor, c: Tensor) -> State:
        return _lstm_gates(torch.addmm(from_input, h * keep, weights.weight_hh_l0.T), c * keep)

    zeros = x.new_zeros(x.shape[1], weights.hidden_size)
    inputs = F.linear(x, weights.weight_ih_l0, weights.bias_ih_l0 + weights.bias_hh_l0)
    return _unroll(step, (zeros, zeros), inputs, (~reset)[..., None].to(x.dtype))


def elmo_words(weights: ELMo, characters: Tensor) -> Tensor:
    """(..., slots) character ids to (..., projection): one convolution a width, on every token."""
    encoder = weights.encoder
    x = F.embedding(characters.flatten(0, -2), encoder.embedding).transpose(1, 2)
    x = torch.cat([F.conv1d(x, taps.transpose(1, 2)).max(-1).values for taps in encoder.filters], 1)
    x = encoder.activation(x + encoder.bias)
    for highway in encoder.highways:
        transform, gate = F.linear(x, highway.weight, highway.bias).chunk(2, -1)
        x = torch.lerp(x.to(gate.dtype), transform.relu(), gate.sigmoid())
    return F.linear(x, encoder.projection.weight, encoder.projection.bias).unflatten(0, characters.shape[:-1])


def _clipped_lstm(weights: nn.Module, suffix: str, x: Tensor) -> Tensor:
    """torch.nn.LSTM cannot clip, so this is a loop, with the input's product taken out of it."""
    names = ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
    ih, hh, hr, bias_ih, bias_hh = (getattr(weights, name + suffix) for name in names)

    def step(from_input: Tensor, h: Tensor, c: Tensor) -> State:
        h, c = _lstm_gates(torch.addmm(from_input, h, hh.T), c, weights.cell_clip)
        return F.linear(h, hr).clamp(-weights.proj_clip, weights.proj_clip), c

    h, c = (x.new_zeros(x.shape[1], size) for size in hr.shape)
    return _unroll(step, (h, c), F.linear(x, ih, bias_ih + bias_hh))


def elmo_stack(weights: ELMo, direction: int, words: Tensor) -> list[Tensor]:
    """One direction's layers, the words first, for (steps, batch, projection) in the order it reads them."""
    layers = [words]
    for index, lstm in enumerate(weights.lstms):
        x = F.dropout(layers[-1], weights.config.dropout, weights.training)
        outputs = _clipped_lstm(lstm, ("_l0", "_l0_reverse")[direction], x)
        layers.append(outputs + x if index else outputs)
    return layers


def elmo_loss(weights: ELMo, characters: Tensor, labels: Tensor) -> Tensor:
    """Takes the arguments of `ELMo.language_model_loss`."""
    words = elmo_words(weights, characters).transpose(1, 2)
    top = torch.stack([elmo_stack(weights, direction, x)[-1] for direction, x in enumerate(words)])
    top = F.dropout(top, weights.config.dropout, weights.training)
    logits = F.linear(top, weights.softmax.weight, weights.softmax.bias)
    return F.cross_entropy(logits.flatten(0, 2), labels.transpose(1, 2).flatten())
