"""Fusing transformers' BERT and GPT-2. Its code is reached only through modules already imported."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fastlm.nn.layer_norm import LayerNorm
from fastlm.ops.attention import attention
from fastlm.ops.gelu import bias_gelu
from fastlm.ops.linear import linear

# Other models hand their attention function options, such as a position bias, that ours does not take.
_MODEL_TYPES = ("bert", "distilbert", "gpt2", "roberta", "xlm-roberta")


def _conv1d(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight.t(), self.bias)


def _gelu(self: Any, input: Tensor) -> Tensor:
    return bias_gelu(input)


def _gelu_tanh(self: Any, input: Tensor) -> Tensor:
    return bias_gelu(input, approximate="tanh")


def _add_and_norm(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
    x = self.dense(hidden_states)
    if not isinstance(self.LayerNorm, LayerNorm) or not isinstance(self.dropout, nn.Dropout):
        return self.LayerNorm(self.dropout(x) + input_tensor)
    return self.LayerNorm.add(x, input_tensor, self.dropout.p * self.dropout.training)[0]


_FORWARDS: dict[str, Any] = {
    "Conv1D": _conv1d,
    "GELUActivation": _gelu,
    "GELUTanh": _gelu_tanh,
    "NewGELUActivation": _gelu_tanh,
    **{
        model + part: _add_and_norm
        for model in ("Bert", "Roberta", "XLMRoberta")
        for part in ("SelfOutput", "Output")
    },
}


def fuse_transformers_module(module: nn.Module) -> None:
    kind: type = type(module)
    if not kind.__module__.startswith("transformers."):
        return
    if kind.__name__ in _FORWARDS:
        module.__class__ = _fused_class(kind)
    config = getattr(module, "config", None)
    if config is not None and getattr(config, "model_type", None) in _MODEL_TYPES:
        _register_attention()
        config._attn_implementation = "fastlm"


@functools.cache
def _fused_class(base: type) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple:  # pickle could not find this class by name
        return _unpickle, (base,), self.__getstate__()

    members = {"forward": _FORWARDS[base.__name__], "__reduce_ex__": reduce, "__module__": __name__}
    return type(base.__name__, (base,), members)


def _unpickle(base: type) -> Any:
    _register_attention()
    return object.__new__(_fused_class(base))


def _register_attention() -> None:
    transformers = sys.modules["transformers"]
    transformers.AttentionInterface.register("fastlm", _attention)
    transformers.AttentionMaskInterface.register("fastlm", _mask)


def _mask(**request: Any) -> Tensor | None:
    """A (batch, keys) mask or None, where padding and causality say it all; otherwise the full 4-D mask."""
    masks = sys.modules["transformers.masking_utils"]
    pattern, keys, padding = request["mask_function"], request["kv_length"], request.get("attention_mask")
    first_query = request.get("q_offset")
    aligned = isinstance(first_query, int) and first_query + request["q_length"] == keys
    plain = pattern is masks.bidirectional_mask_function or (
        pattern is masks.causal_mask_function and aligned
    )
    if plain and not request.get("kv_offset") and (padding is None or padding.shape[1] == keys):
        return padding
    return masks.sdpa_mask(**request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    mask, causal = attention_mask, module.is_causal if is_causal is None else is_causal
    if options.get("output_attentions") or _weights_are_recorded():
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(
            module, query, key, value, _bias(query, key, mask, causal), scaling=scaling, dropout=dropout
        )
    if mask is not None and mask.dim() == 4:
        out = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling)
    else:
        out = attention(query, key, value, causal=causal, key_mask=mask, dropout=dropout, scale=scaling)
    return out.transpose(1, 2), None


def _weights_are_recorded() -> bool:
    """GPT-2 does not pass `output_attentions` down; only the recorder of outputs knows of it."""
    recorder = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return recorder is not None and "attentions" in (recorder.get() or ())


def _bias(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """What `_mask` returned, as numbers to add to the scores."""
    if mask is None or mask.dim() == 2:
        queries, keys = query.shape[2], key.shape[2]
        seen = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
        mask = seen if mask is None else seen & mask[:, None, None]
    return mask if mask.is_floating_point() else (~mask).to(query.dtype) * torch.finfo(query.dtype).min
