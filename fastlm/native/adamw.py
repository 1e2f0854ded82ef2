"""The update of fastlm.reference.adamw, for contiguous CPU tensors of one dtype."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import DTYPE_CODES
from fastlm.spec import AdamWSettings


def step(slots: list[tuple[Tensor, ...]], grad_factor: Tensor, settings: AdamWSettings) -> None:
    sizes = [slot[0].numel() for slot in slots]
    addresses = [list(map(Tensor.data_ptr, slot)) for slot in slots]
    _C.adamw_step(torch.get_num_threads(), DTYPE_CODES[slots[0][0].dtype], sizes, addresses, grad_factor.item(), settings)
