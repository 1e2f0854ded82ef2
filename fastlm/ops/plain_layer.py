"""The shortcut for a CPU recurrent layer of one direction, with full rows and no options.

fastlm.ops.recurrent does the same work, but its checks and views take longer than a small step does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, launchers
from fastlm.ops.primitive import differentiable_gradients, needs_grad, needs_reference
from fastlm.reference import recurrent as reference
from fastlm.spec import Cell, Weights


def _reference(kind: str, x: Tensor, h: Any, c: Any, *weights: Any) -> tuple[Any, ...]:
    *steps, batch, features = x.shape
    zeros = x.new_zeros(1, batch, weights[1].shape[1])
    h, c = (zeros if part is None else part.view_as(zeros) for part in (h, c))
    sizes = [batch] * (steps[0] if steps else 1)
    outputs, h, c = reference.recurrent(
        x.view(-1, 1, features), h, c, [Weights(*weights)], Cell(kind), [False], sizes, None, None
    )
    return (outputs.view(*steps, batch, -1), h, c) if steps else (None, h[0], c[0])


class _PlainLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, *tensors: Any) -> tuple[Any, ...]:
        results, tape = launchers("cpu", "plain_layer").forward(kind, tensors, True)
        ctx.save_for_backward(*tensors, *tape)
        ctx.set_materialize_grads(False)
        ctx.kind = kind
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        saved, kind = ctx.saved_tensors, ctx.kind
        tensors, tape = saved[:-3], saved[-3:]
        if needs_reference(*upstream):
            return None, *differentiable_gradients(lambda *x: _reference(kind, *x), tensors, upstream)
        wanted = ctx.needs_input_grad[1:]
        return None, *launchers("cpu", "plain_layer").backward(kind, tensors, tape, upstream, wanted)


def plain_state(hx: Any, paired: bool, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
    """A caller's state as contiguous (h, c), or None unless it has the expected form."""
    if hx is None:
        return None, None
    if paired and (type(hx) not in (tuple, list) or len(hx) != 2):
        return None
    h, c = hx if paired else (hx, hx)
    if not (isinstance(h, Tensor) and isinstance(c, Tensor) and h.shape == shape == c.shape):
        return None
    return h.contiguous(), c.contiguous() if paired else None


def try_plain_layer(kind: str, x: Tensor, h: Any, c: Any, weights: Sequence[Any]) -> tuple[Any, ...] | None:
    """(outputs, h, c), or None to leave the call, and the wording of any error, to fastlm.ops.recurrent.

    x is (steps, batch, features) with states of (1, batch, units), or one step without those first axes.
    `weights` are weight_ih, weight_hh, bias_ih and bias_hh.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    tensors = (x, h, c, *weights)
    if choose(*tensors) != "cpu" or not (native := launchers("cpu", "plain_layer")).suits(x, weights[0]):
        return None
    try:
        if needs_grad(*tensors):
            return _PlainLayer.apply(kind, *tensors)
        return native.forward(kind, tensors, False)[0]
    except ValueError:
        return None
