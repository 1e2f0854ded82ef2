"""What all ops share between autograd and their backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fastlm.ops.backends import SHAPES_ONLY, is_lazy

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LIBRARY = torch.library.Library("fastlm", "DEF")


def primitive(
    function: Callable[_Arguments, _Result], mutates: Sequence[str] = ()
) -> Callable[_Arguments, _Result]:
    """Registers `function(backend, ...)` as an operator that torch.compile keeps whole.

    Its fake implementation is the function itself, with launchers that do nothing. Eager calls skip the
    dispatcher.
    """
    name = function.__name__.lstrip("_")
    body: Callable[..., Any] = function
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastlm::{name}", lambda _, *args: body(SHAPES_ONLY, *args), lib=_LIBRARY)
    operator = getattr(torch.ops.fastlm, name).default

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def needs_reference(*grads: Tensor | None) -> bool:
    """Whether a backward pass is to be differentiated itself, or has gradients that no kernel can read."""
    if torch.is_grad_enabled():
        return True
    if not torch.compiler.is_compiling():
        for grad in grads:
            if grad is not None and (torch._C._functorch.is_legacy_batchedtensor(grad) or is_lazy(grad)):
                return True
    return False


def differentiable_gradients(
    reference: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of `reference(*inputs)`; under create_graph=True, with a graph of their own."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart when one tensor is passed twice or one input derives from another.
        aliases = [x if x is None else x.view_as(x) for x in inputs]
        outputs = reference(*aliases)
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and needs_grad(y)]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        results, seeds = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(results, wanted, seeds, create_graph=create_graph, allow_unused=True)
        )
        return [next(found) if needs_grad(x) else None for x in aliases]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `x`, or None where it leaves `x` alone."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.is_floating_point():
        return None if x.dtype == torch.float64 else torch.get_autocast_dtype(device)
    return None


def cast(x: Tensor | None, dtype: torch.dtype | None) -> Any:
    return x if x is None or dtype is None or x.dtype == dtype else x.to(dtype)


def unit_stride(x: Tensor) -> Tensor:
    """`x` with neighbouring elements along its last axis; kernels take any other strides as they are."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def as_rows(x: Tensor) -> Tensor:
    """`x` as a contiguous matrix whose columns are its last axis."""
    return (x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])).contiguous()


def distinct(tensors: Sequence[Tensor | None]) -> Sequence[Any]:
    """Inputs for an autograd.Function: torch.compile refuses one that gets the same tensor twice."""
    if torch.compiler.is_compiling():
        return [x if x is None else x.view_as(x) for x in tensors]
    return tensors


def constant(value: Any) -> Any:
    """A setting for an autograd.Function: torch.compile fails on a symbolic float first read inside one."""
    if torch.compiler.is_compiling() and isinstance(value, float):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value
