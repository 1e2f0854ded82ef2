"""Dropout on a contiguous matrix."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import array, dropout, output


def forward(x: Tensor, out: Tensor, p: float, seed: Tensor) -> None:
    _C.dropout_forward(torch.get_num_threads(), array(x), output(out), dropout(p, seed))
