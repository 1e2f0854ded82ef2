"""Swapping fused layers into someone else's model."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from fastlm.nn.attention import MultiheadAttention
from fastlm.nn.dropout import Dropout
from fastlm.nn.fuse_transformers import fuse_transformers_module
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.lstm_cell import LSTMCell
from fastlm.nn.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """PyTorch's layer, less the inference shortcut that reads its sublayers' weights and never calls them."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src.is_nested:  # how nn.TransformerEncoder passes a padded batch at inference
            rows = src.unbind()
            padding = (
                nn.utils.rnn.pad_sequence([row.new_ones(len(row)) for row in rows], batch_first=True) == 0
            )
            out = self.forward(src.to_padded_tensor(0.0), src_mask, padding, is_causal)
            return torch.nested.as_nested_tensor([out[i, : len(row)] for i, row in enumerate(rows)])
        masks = (src_mask, src_key_padding_mask, is_causal)
        if self.norm_first:
            src = src + self._sa_block(self.norm1(src), *masks)
            return src + self._ff_block(self.norm2(src))
        src = self.norm1(src + self._sa_block(src, *masks))
        return self.norm2(src + self._ff_block(src))


_FUSED: dict[type[nn.Module], type[nn.Module]] = {
    nn.Dropout: Dropout,
    nn.GRU: GRU,
    nn.LSTM: LSTM,
    nn.LSTMCell: LSTMCell,
    nn.LayerNorm: LayerNorm,
    nn.Linear: Linear,
    nn.MultiheadAttention: MultiheadAttention,
    nn.RNN: RNN,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}


def fuse(model: Model) -> Model:
    """Swap fused layers into `model`, in place, and return it.

    Only each layer's class changes, so parameters, names and hooks stay as they are. A subclass of a
    PyTorch layer may compute anything, and is left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if any(x.is_complex() for x in module.parameters(recurse=False)):
            continue
        if type(module) in _FUSED:
            module.__class__ = _FUSED[type(module)]
        else:
            fuse_transformers_module(module)
    return model
