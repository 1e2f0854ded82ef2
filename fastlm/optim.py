"""Optimizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastlm.ops.adamw import Slot, adamw
from fastlm.ops.backends import is_lazy
from fastlm.ops.checks import same_device
from fastlm.ops.clip import Gradients, check_limit, clip_factor
from fastlm.spec import AdamWSettings


class AdamW(torch.optim.AdamW):
    """torch.optim.AdamW in one pass over memory, with global-norm clipping folded in.

    With `max_grad_norm`, the update reads the gradients as if they were clipped and leaves them unchanged.
    `grad_norm` then holds the last step's norm, and a step whose norm is not finite changes nothing.
    `foreach`, `fused` and `capturable` only travel with the state dict.
    """

    # Makes torch.amp.GradScaler hand over `grad_scale` and `found_inf` instead of unscaling in its own pass.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: ParamsT, *args: Any, max_grad_norm: float | None = None, **kwargs: Any
    ) -> None:
        if max_grad_norm is not None:
            check_limit("max_grad_norm", max_grad_norm)
        if kwargs.get("differentiable"):
            raise ValueError("fastlm's AdamW is not differentiable; torch.optim.AdamW is")
        super().__init__(params, *args, **kwargs)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    def _slot(self, parameter: Tensor, grad: Tensor, amsgrad: bool) -> Slot:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]
            state.update({name: torch.zeros_like(parameter) for name in moments})
        # The count lives beside its parameter, so that skipping a step needs no word from the device.
        count = state["step"]
        if count.dtype is not torch.float32 or not same_device(count, parameter):
            count = state["step"] = count.to(parameter.device, torch.float32)
        slot = (
            parameter,
            grad.clone() if is_lazy(grad) else grad,
            count,
            state["exp_avg"],
            state["exp_avg_sq"],
        )
        return (*slot, state["max_exp_avg_sq"]) if amsgrad else slot

    def _grad_factor(self, grads: list[Tensor]) -> Tensor:
        """Undoes loss scaling and clips; NaN when the step is to be skipped."""
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        factor = (
            torch.ones((), dtype=torch.float64) if loss_scale is None else 1 / loss_scale.double().squeeze()
        )
        if self.max_grad_norm is not None:
            norm = Gradients(grads).norm(2.0) * factor
            self.grad_norm = norm.float()
            factor = factor * clip_factor(norm, self.max_grad_norm)
        if isinstance(found_inf, Tensor):
            factor = torch.where(found_inf.squeeze() > 0, torch.nan, factor.to(found_inf.device))
        return factor

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            slots = [
                [
                    self._slot(x, grad, group["amsgrad"])
                    for x in {id(x): x for x in group["params"]}.values()
                    if (grad := x.grad) is not None
                ]
                for group in self.param_groups
            ]
            factor = self._grad_factor([slot[1] for group in slots for slot in group])
            adamw(
                [
                    (members, _settings(group), -factor if group["maximize"] else factor)
                    for members, group in zip(slots, self.param_groups, strict=True)
                ]
            )
        return loss


def _settings(group: dict[str, Any]) -> AdamWSettings:
    return AdamWSettings(*map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])))
