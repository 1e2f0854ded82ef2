"""An output projection and its loss, with all the logits in memory."""

import torch.nn.functional as F
from torch import Tensor

from fastlm.spec import wide


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    labels = labels.to(hidden.device)
    hidden = hidden.masked_fill((labels == ignore_index)[:, None], 0)
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    return F.cross_entropy(
        logits.to(wide(logits.dtype)), labels, ignore_index=ignore_index, reduction=reduction
    )
