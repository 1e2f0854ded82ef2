"""The AdamW update of many parameters at once."""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, fall_back, launchers
from fastlm.ops.checks import FLOATS, same_device
from fastlm.ops.clip import is_sharded, memory_order
from fastlm.reference import adamw as reference
from fastlm.spec import AdamWSettings

# Parameter, gradient, float32 step count on their device, mean, mean square[, AMSGrad's peak].
Slot = tuple[Tensor, ...]


def _local(slot: Any) -> Slot:
    """A slot as plain real tensors, with the axes in the order that the parameter has in memory."""
    parameter, grad, count, *moments = slot
    if grad.layout != torch.strided:
        raise TypeError("AdamW does not take sparse gradients; torch.optim.SparseAdam does")
    if is_sharded(parameter):
        grad = grad.redistribute(placements=parameter.placements)
    tensors = [x.to_local() if is_sharded(x) else x for x in (parameter, grad, *moments)]
    tensors = [torch.view_as_real(x) if x.is_complex() else x for x in tensors]
    order = memory_order(tensors[0])
    parameter, grad, *moments = (x.permute(order) for x in tensors)
    return parameter, grad.contiguous(), count, *moments


def _is_flat(slot: Slot) -> bool:
    """Checks that a slot's tensors agree, and says whether a kernel can walk them as flat arrays."""
    parameter, grad, count, *moments = slot
    shape, dtype = parameter.shape, parameter.dtype
    flat = dtype in FLOATS and parameter.is_contiguous() and not is_sharded(parameter)
    for x in (grad, *moments):
        if x.shape != shape or not same_device(x, parameter):
            raise ValueError(
                f"a parameter is {tuple(shape)} on {parameter.device}, but its gradient or optimizer state "
                f"is {tuple(x.shape)} on {x.device}"
            )
        flat = flat and x.dtype is dtype and x.layout is torch.strided and x.is_contiguous()
    return flat and count.numel() == 1


def adamw(updates: list[tuple[list[Slot], AdamWSettings, Tensor]]) -> None:
    """Applies each (slots, settings, gradient factor), as fastlm.reference.adamw.step describes.

    Every slot is checked before any parameter changes.
    """
    launches = []
    for slots, settings, grad_factor in updates:
        groups: dict[tuple[Any, ...], list[Slot]] = {}
        for slot in slots:
            flat = _is_flat(slot) or _is_flat(slot := _local(slot))
            groups.setdefault((slot[0].device, slot[0].dtype, flat), []).append(slot)
        for (device, _, flat), group in groups.items():
            backend = (
                choose(group[0][0]) if flat else fall_back("a parameter's tensors differ in layout or dtype")
            )
            launches.append(
                (backend, group, grad_factor.to(device, non_blocking=grad_factor.is_cpu), settings)
            )
    for backend, group, grad_factor, settings in launches:
        (reference if backend == "reference" else launchers(backend, "adamw")).step(
            group, grad_factor, settings
        )
        torch.autograd.graph.increment_version([slot[0] for slot in group])
