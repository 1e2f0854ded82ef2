"""The losses of the task heads, which follow transformers'."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.models.inputs import IGNORED, integers, within
from fastlm.nn.packing import Packing, move

Count = Tensor | int | None  # labels in the whole accumulated batch; None for a plain mean


def class_loss(logits: Tensor, labels: Tensor, count: Count = None) -> Tensor:
    """Cross-entropy over (rows, classes), which is 0 when every label is ignored."""
    classes = logits.shape[1]
    labelled = labels != IGNORED
    valid = within(labels * labelled, classes, f"a label lies outside the {classes} classes")
    labels = move(torch.where(labelled, valid, IGNORED), logits.device)
    total = F.cross_entropy(_widen(logits), labels, reduction="sum")
    return share(total, labelled.sum() if count is None else count)


def share(total: Tensor, count: Tensor | int) -> Tensor:
    return total / (
        move(count, total.device).reshape(()).clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
    )


def side_loss(mean: Tensor, labels: Tensor | None, count: Count) -> Tensor:
    """A second objective's loss, weighed as its micro-batch's `labels` are in the accumulated batch."""
    if count is None or labels is None:
        return mean
    return share(mean * move((labels != IGNORED).sum(), mean.device), count)


def sequence_loss(logits: Tensor, labels: Tensor, problem: str | None, count: Count) -> Tensor:
    """With no `problem` given, one output means regression, and real-valued labels mean several at once."""
    rows, classes = logits.shape
    if problem is None and classes > 1:
        problem = f"{'multi' if labels.is_floating_point() else 'single'}_label_classification"
    if problem == "single_label_classification":
        return class_loss(logits, integers("labels", labels.flatten(), (rows,)), count)
    if labels.numel() != logits.numel():
        raise ValueError(f"labels has shape {tuple(labels.shape)}; the head gives {(rows, classes)}")
    logits = _widen(logits)
    loss = F.binary_cross_entropy_with_logits if problem == "multi_label_classification" else F.mse_loss
    total = loss(logits, move(labels, logits.device).to(logits.dtype).view_as(logits), reduction="sum")
    return share(total, logits.numel() if count is None else count)


def span_loss(logits: Tensor, positions: Tensor, packing: Packing) -> Tensor:
    """The loss of one end of the answers, over real tokens. An answer outside them is ignored."""
    positions = move(integers("an answer's positions", positions.flatten(), (packing.batch,)), packing.home)
    inside = (positions >= 0) & (positions < packing.length)
    if packing.mask is not None:
        inside = inside & packing.mask.gather(1, (positions * inside)[:, None])[:, 0]
        logits = logits.masked_fill(~move(packing.mask, logits.device), torch.finfo(logits.dtype).min)
    return class_loss(logits, torch.where(inside, positions, IGNORED))


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
