"""Attention on (batch, heads, length, dim) tensors. `log_sums` is each query's log softmax denominator."""

from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import array, dropout, output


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
    return array(q), array(k), array(v), output(out), array(log_sums), array(key_mask), array(offsets), causal, scale, dropout(p, seed)


def forward(*inputs: Any) -> None:
    _C.attention_forward(torch.get_num_threads(), _inputs(*inputs))


def backward(grad: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, *inputs: Any) -> None:
    _C.attention_backward(torch.get_num_threads(), _inputs(*inputs), array(grad), *map(output, (grad_q, grad_k, grad_v)))
