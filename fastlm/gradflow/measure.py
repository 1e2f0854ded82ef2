"""The gradient of one step's loss with respect to every earlier state."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from fastlm.gradflow.unroll import is_standard, unroll_module, unroll_standard

_LARGEST_SLOPE = {"tanh": 1.0, "relu": 1.0, "sigmoid": 0.25}
# A gradient holds if it changes by less than this factor over the measured distance, or over this many steps.
TOLERATED_CHANGE, _SHORTEST_HORIZON = 1e3, 100


@dataclass(frozen=True, eq=False)
class GradientFlow:
    """`norms[d]` is the norm of the loss's gradient with respect to the state handed on d steps earlier.

    `norms[0]` is that with respect to the step's own output. `bound` is laid out alike, and is None unless
    the layer is a plain RNN of one layer. Both are float64, on the CPU.
    """

    norms: Tensor
    bound: Tensor | None

    @property
    def rate(self) -> float:
        """The factor by which the gradient changes for each step back, fitted as far as it stays in range."""
        points = [
            (d, math.log(norm)) for d, norm in enumerate(self.norms.tolist()) if d and 0 < norm < math.inf
        ]
        if len(points) < 2:
            return math.inf if self.norms.isinf().any() else 0.0
        return math.exp(linear_regression([d for d, _ in points], [y for _, y in points]).slope)

    @property
    def verdict(self) -> Literal["vanishes", "holds", "explodes"]:
        limit = TOLERATED_CHANGE ** (1 / max(len(self.norms) - 1, _SHORTEST_HORIZON))
        if self.norms.isinf().any() or self.rate > limit:
            return "explodes"
        return "vanishes" if self.norms[-1] == 0 or self.rate < 1 / limit else "holds"

    def __str__(self) -> str:
        return f"the gradient {self.verdict}: x{self.rate:.3g} a step, over {len(self.norms) - 1} steps"


def _norm(grads: Sequence[Tensor]) -> float:
    """Infinite after an overflow. Scaled first: squares leave float64's range long before values do."""
    values = torch.cat([grad.flatten().double() for grad in grads])
    largest = float(values.abs().max())
    if not math.isfinite(largest):
        return math.inf
    return largest and largest * float((values / largest).norm())


def _bound(layer: Any, norms: Tensor) -> Tensor | None:
    plain = is_standard(layer) and layer.mode.startswith("RNN") and not getattr(layer, "norm", None)
    if not plain or layer.num_layers > 1:
        return None
    stretch = torch.linalg.matrix_norm(cast(Tensor, layer.weight_hh_l0).detach().cpu().double(), 2)
    return norms[0] * (stretch * _LARGEST_SLOPE[layer.nonlinearity]) ** torch.arange(len(norms))


def _gradient_norms(loss: Tensor, groups: list[list[Tensor]]) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise TypeError("loss must return a tensor computed from the output that it is given")
    tensors = [x for group in groups for x in group]
    grads = iter(torch.autograd.grad(loss.sum(), tensors, materialize_grads=True))
    return torch.tensor([_norm([next(grads) for _ in group]) for group in groups], dtype=torch.float64)


def _time_axis(layer: Any, inputs: Tensor, batch_first: bool | None) -> int:
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a tensor, not {type(inputs).__name__}; pad it and pass lengths")
    standard = is_standard(layer)
    if not (inputs.dim() and inputs.numel()):
        raise ValueError(f"inputs of shape {tuple(inputs.shape)} hold no sequence")
    if standard and (inputs.dim() not in (2, 3) or not inputs.is_floating_point()):
        raise ValueError(f"inputs must be floats with 2 or 3 axes, not {inputs.dtype} with {inputs.dim()}")
    batch_first = getattr(layer, "batch_first", False) if batch_first is None else batch_first
    batched = inputs.dim() == 3 if standard else inputs.dim() > 1
    return int(bool(batch_first) and batched)


def _random_projection(output: Tensor) -> Tensor:
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return output * direction.to(output)


@contextlib.contextmanager
def _without_dropout_or_traces(layer: Any) -> Iterator[None]:
    """Batch norm keeps its mode, but whatever it does to its running statistics is undone."""
    layer = layer if isinstance(layer, nn.Module) else nn.Module()
    modes = {module: module.training for module in layer.modules()}
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    try:
        for module in modes:
            module.training &= hasattr(module, "running_mean")
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's layers have no backward in evaluation mode
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for name, buffer in buffers.items():
            layer.get_buffer(name).data.copy_(buffer)


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_flow(
    layer: Callable[..., Any],
    inputs: Tensor,
    loss: Callable[[Tensor, int], Tensor] | None = None,
    *,
    step: int = -1,
    state: Any = None,
    lengths: Tensor | Sequence[int] | None = None,
    reset: Tensor | None = None,
    batch_first: bool | None = None,
) -> GradientFlow:
    """Measures how the gradient of the loss at `step` changes on its way back to each earlier state.

    `layer` is fastlm's or torch.nn's LSTM, GRU or RNN, or anything else that maps (input, state) to
    (output, state). `loss(output, step)` gets that step's output, without the time axis; by default it is a
    fixed random projection. `batch_first` defaults to the layer's own. Dropout is off, and the layer's
    weights, gradients and statistics are left as they were.
    """
    standard = is_standard(layer)
    time_axis = _time_axis(layer, inputs, batch_first)
    if not standard and (lengths is not None or reset is not None):
        raise ValueError("lengths and reset apply only to an LSTM, GRU or RNN")
    steps = inputs.shape[time_axis]
    if not -steps <= step < steps or step % steps < 2:
        raise ValueError(f"step {step} of {steps} must exist and have at least two steps before it")
    step %= steps
    if lengths is not None and not (torch.as_tensor(lengths) > step).any():
        raise ValueError(f"no row reaches step {step}; choose an earlier step")

    with _without_dropout_or_traces(layer):
        if standard:
            outputs, states = unroll_standard(layer, inputs, state, lengths, reset, time_axis)
        else:
            outputs, states = unroll_module(layer, inputs, state, time_axis)
        output, earlier = outputs[step], states[:step][::-1]
        if not all(earlier) or not output.requires_grad:
            raise ValueError(
                f"the output at step {step} does not depend on a state of floating-point tensors"
            )
        if not output.isfinite().all():
            raise ValueError(f"the output at step {step} is not finite: the state overflowed, or met a NaN")
        dtype = inputs.dtype if standard else output.dtype
        value = _random_projection(output) if loss is None else loss(output.to(dtype), step)
        norms = _gradient_norms(value, [[output], *earlier])
    if not 0 < norms[0] < math.inf:
        raise ValueError(f"the loss's gradient at step {step} is {norms[0]:g}: there is no flow to measure")
    return GradientFlow(norms, _bound(layer, norms))
