"""The loss of rows of logits."""

import torch
from torch import Tensor

from fastlm import _C


def rows(logits: Tensor, labels: Tensor, losses: Tensor, gradient: bool) -> None:
    """Overwrites the logits; with `gradient`, by softmax - one_hot."""
    _C.cross_entropy_rows(torch.get_num_threads(), logits, labels, losses, gradient)
