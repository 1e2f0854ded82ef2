"""Attention on (batch, heads, length, dim) tensors. `log_sums` is each query's log softmax denominator."""

from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arguments import dropout


def _inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    key_mask: Tensor | None,
    offsets: Tensor | None,
    longest: int,
    causal: bool,
    scale: float,
    p: float,
    seed: Tensor | None,
) -> tuple[Any, ...]:
    return q, k, v, out, log_sums, key_mask, offsets, causal, scale, dropout(p, seed)


def forward(*inputs: Any) -> None:
    _C.attention_forward(torch.get_num_threads(), _inputs(*inputs))


def backward(grad: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, *inputs: Any) -> None:
    _C.attention_backward(torch.get_num_threads(), _inputs(*inputs), grad, grad_q, grad_k, grad_v)
