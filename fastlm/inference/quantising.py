"""Giving a GPT or BERT int8 weights."""

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from fastlm.inference.batches import run
from fastlm.inference.rows import Frame, token_ids
from fastlm.models.base import Transformer
from fastlm.nn.int8 import Int8Linear

_LAYERS = ("qkv", "attention_out", "up", "down")
# A layer's few very large input features are the same in any text, so a little of it finds them.
_SAMPLE = (
    "The harbour town was founded in 1642, and by the end of that century it had three churches, a market "
    'and some 4,000 people. "We never meant to stay," Maria Okafor wrote to her brother, "but the fishing '
    'was good." Today most of them work in shops, schools or the new hospital.\n\nWhy does ice float? Water '
    "expands as it freezes, so the solid is less dense than the liquid. I didn't enjoy the film: it's slow, "
    "and far too long. Shares fell 2% on Monday after the company cut its forecast."
)
_FEWEST_TOKENS = 16


@torch.no_grad()
def quantise(model: Transformer, tokenizer: Tokenizer) -> None:
    """Replaces the blocks' layers and the output layer, one at a time. Small heads stay as they are."""
    inputs, features = _typical_inputs(model, tokenizer)
    for block in model.blocks:
        for name in _LAYERS:
            layer = getattr(block, name)
            setattr(block, name, Int8Linear(layer.weight, layer.bias, inputs.pop(layer, None)))
    if model.config.lm_head:
        weight = (model.output or model.tokens).weight
        del model.output
        model.add_module("output", Int8Linear(weight, None, features))


def _typical_inputs(
    model: Transformer, tokenizer: Tokenizer
) -> tuple[dict[nn.Module, Tensor], Tensor | None]:
    """What the blocks' layers and the output layer take in; nothing if the sample gives few tokens."""
    frame, inputs = Frame(tokenizer), {}
    ids = token_ids(tokenizer, [_SAMPLE])[0][: model.config.max_length - frame.specials]
    if len(ids) < _FEWEST_TOKENS:
        return {}, None

    def keep(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[layer] = arguments[0][1:].clone()  # the first token's state is unlike any other's

    hooks = [
        getattr(block, name).register_forward_pre_hook(keep) for block in model.blocks for name in _LAYERS
    ]
    ((_, out),) = run(model, [frame(ids)], output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    return inputs, model._lm_features(out.last_hidden_state[0, 1:]) if model.config.lm_head else None
