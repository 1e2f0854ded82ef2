"""Dropout on a contiguous matrix."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arguments import dropout


def forward(x: Tensor, out: Tensor, p: float, seed: Tensor) -> None:
    _C.dropout_forward(torch.get_num_threads(), x, out, dropout(p, seed))
