"""Layers that take torch.nn's arguments and state dicts."""

from fastlm.nn.attention import MultiheadAttention
from fastlm.nn.dropout import Dropout
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.lstm_cell import LSTMCell
from fastlm.nn.recurrent import GRU, LSTM, RNN
from fastlm.nn.transformer import TransformerBlock
from fastlm.nn.windows import truncated_bptt

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Dropout",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "TransformerBlock",
    "truncated_bptt",
]
