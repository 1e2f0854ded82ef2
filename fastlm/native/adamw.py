"""The update of fastlm.reference.adamw, for contiguous CPU tensors of one dtype."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.spec import AdamWSettings


def step(slots: list[tuple[Tensor, ...]], grad_factor: Tensor, settings: AdamWSettings) -> None:
    _C.adamw_step(torch.get_num_threads(), slots, grad_factor.item(), settings)
