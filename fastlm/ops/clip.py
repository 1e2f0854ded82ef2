"""Global-norm gradient clipping."""

import functools
import math
from collections.abc import Iterable
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import PLAIN_TENSORS, choose, fall_back, launchers
from fastlm.ops.checks import FLOATS
from fastlm.ops.primitive import primitive
from fastlm.reference import clip as reference

_FUSED_NORMS = (2.0, 1.0, math.inf)
# torch.nn.utils.clip_grad_norm_ adds this to the norm that it divides by.
_NORM_OFFSET = 1e-6


@primitive
def _gradient_norm(backend: str, tensors: list[Tensor], norm_type: float) -> Tensor:
    out = tensors[0].new_empty((), dtype=torch.float64)
    launchers(backend, "clip").norm(tensors, norm_type, out)
    return out


@functools.partial(primitive, mutates=["tensors"])
def _scale_gradients(backend: str, tensors: list[Tensor], factor: Tensor) -> None:
    launchers(backend, "clip").scale_(tensors, factor)
    torch.autograd.graph.increment_version(tensors)


def is_sharded(x: Tensor) -> bool:
    # Looks for the attribute so that users without DTensors never import torch.distributed.tensor.
    return type(x) not in PLAIN_TENSORS and hasattr(x, "device_mesh")


def memory_order(x: Tensor) -> list[int]:
    """The permutation of axes that makes `x` contiguous, if any does."""
    return sorted(range(x.dim()), key=x.stride, reverse=True)


def _values(grad: Any, summed: bool) -> Tensor:
    """The stored numbers of a sparse, sharded or permuted gradient; with `summed`, its true entries."""
    if is_sharded(grad):
        from torch.distributed.tensor import Replicate

        if summed and any(placement.is_partial() for placement in grad.placements):
            grad = grad.redistribute(
                placements=[Replicate() if x.is_partial() else x for x in grad.placements]
            )
        grad = grad.to_local()
    if grad.is_sparse:
        grad = (grad.coalesce() if summed else grad)._values()
    elif grad.layout != torch.strided:
        grad = grad.values()
    return grad.permute(memory_order(grad))


def _all_alike(grads: list[Tensor]) -> bool:
    """The usual case, found without a Python loop: plain, contiguous, and of one device and dtype."""
    return (
        set(map(type, grads)) == {Tensor}
        and set(map(attrgetter("layout"), grads)) == {torch.strided}
        and len(set(map(attrgetter("dtype"), grads))) == 1
        and (all(map(attrgetter("is_cpu"), grads)) or len(set(map(attrgetter("device"), grads))) == 1)
        and all(map(Tensor.is_contiguous, grads))
    )


class Gradients:
    """Distinct gradients, in groups that one launch can take: same device, dtype and sharding."""

    def __init__(self, grads: Iterable[Tensor]) -> None:
        self._groups: dict[tuple[Any, ...], list[Tensor]] = {}
        self._irregular: list[Tensor] = []
        grads = list({id(grad): grad for grad in grads}.values())
        if not torch.compiler.is_compiling():
            grads = list(filterfalse(Tensor._is_zerotensor, grads))  # autograd's zeros have no memory
            if _all_alike(grads):
                self._groups[grads[0].device, grads[0].dtype, True, None] = grads
                return
        for grad in grads:
            if type(grad) is Tensor and grad.layout is torch.strided and grad.is_contiguous():
                self._groups.setdefault((grad.device, grad.dtype, True, None), []).append(grad)
            else:
                self._irregular.append(grad)

    def _batches(self, summed: bool) -> list[tuple[str, list[Tensor], Any]]:
        """(backend, tensors, sharding) for each group."""
        groups = {key: list(group) for key, group in self._groups.items()}
        for grad in self._irregular:
            values, placed = _values(grad, summed), is_sharded(grad)
            sharding = (grad.device_mesh, tuple(grad.placements)) if placed else None  # type: ignore[attr-defined]
            # Whether a shard is contiguous may differ between ranks, but all must form the same groups.
            values = values.contiguous() if summed and placed else values
            groups.setdefault((values.device, values.dtype, values.is_contiguous(), sharding), []).append(
                values
            )
        return [
            (
                choose(tensors[0])
                if dense and dtype in FLOATS
                else fall_back("a gradient is complex or has gaps"),
                tensors,
                sharding,
            )
            for (_, dtype, dense, sharding), tensors in groups.items()
        ]

    def norm(self, norm_type: float) -> Tensor:
        """The global norm in float64, on the first gradient's device."""
        norms = []
        for backend, tensors, sharding in self._batches(summed=True):
            if backend != "reference" and norm_type not in _FUSED_NORMS:
                backend = fall_back("the clipping kernels take norm types 1, 2 and inf")
            norm = (
                reference.norm(tensors, norm_type)
                if backend == "reference"
                else _gradient_norm(backend, tensors, norm_type)
            )
            norms.append(norm if sharding is None else _across_shards(norm, norm_type, *sharding))
        if len(norms) < 2:
            return norms[0] if norms else torch.zeros((), dtype=torch.float64)
        return reference.combine(torch.stack([x.to(norms[0].device) for x in norms]), norm_type)

    def scale_(self, factor: Tensor) -> None:
        """Multiplies every gradient by `factor` if that is below one."""
        for backend, tensors, _ in self._batches(summed=False):
            local = factor.to(tensors[0].device)
            reference.scale_(tensors, local) if backend == "reference" else _scale_gradients(
                backend, tensors, local
            )

    @property
    def has_float64(self) -> bool:
        return torch.float64 in [key[1] for key in self._groups] + [x.dtype for x in self._irregular]


def _across_shards(norm: Tensor, norm_type: float, mesh: Any, placements: Any) -> Tensor:
    for axis, placement in enumerate(placements):
        if not (placement.is_replicate() or placement.is_partial()):
            norms = [torch.empty_like(norm) for _ in range(mesh.size(axis))]
            torch.distributed.all_gather(norms, norm, group=mesh.get_group(axis))
            norm = reference.combine(torch.stack(norms), norm_type)
    return norm


def check_limit(name: str, limit: float) -> None:
    if not limit >= 0:
        raise ValueError(f"{name} must be zero or more, not {limit}")


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """What brings this norm within the limit: 1 if it is within it, NaN if it is not finite."""
    return torch.where(norm <= limit, 1.0, limit / (norm + _NORM_OFFSET)) + (norm - norm)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales gradients in place so that their global norm is at most `max_norm`; returns the norm before.

    Takes torch.nn.utils.clip_grad_norm_'s arguments; `foreach` has no effect. Gradients are not written to
    when their norm is within the limit or is not finite.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    check_limit("max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    gradients = Gradients([grad for x in parameters if (grad := x.grad) is not None])
    norm = gradients.norm(norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradients' norm of order {norm_type} is non-finite ({norm.item()}), so it cannot be clipped"
        )
    # Reading a norm that is on the host costs nothing, and spares the second pass.
    if torch.compiler.is_compiling() or not norm.is_cpu or norm.item() > max_norm:
        gradients.scale_(clip_factor(norm, max_norm))
    return norm if gradients.has_float64 else norm.float()
