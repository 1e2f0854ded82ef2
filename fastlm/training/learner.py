"""One optimizer step: accumulation, mixed precision, clipping, and the state that steps depend on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlm.optim import AdamW
from fastlm.training.job import Job, MicroBatch
from fastlm.training.parallel import Replicated, Sharded, gathered
from fastlm.training.settings import Settings
from fastlm.training.team import Team


class Learner:
    def __init__(self, job: Job, settings: Settings, team: Team) -> None:
        self.job, self.settings, self.team = job, settings, team
        self.parallel = (Sharded if settings.fsdp else Replicated)(job.model, team)
        self.dtype = _precision(settings.precision, team.device)
        self.trained = {name: x for name, x in job.model.named_parameters() if x.requires_grad}
        groups: list[dict[str, Any]] = [
            {"params": [x for x in self.trained.values() if x.dim() > 1]},
            {"params": [x for x in self.trained.values() if x.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW(
            groups,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=self.dtype == torch.float16)
        count = settings.micro_batches(team.size)
        self._parts = range(team.rank * count, (team.rank + 1) * count)
        if settings.cuda_graph:
            self._capture()

    def batches(self, step: int) -> list[MicroBatch]:
        return [self.job.batch(step, part, self.team.size * len(self._parts)) for part in self._parts]

    def step(self, step: int, batches: Sequence[MicroBatch], labels: int) -> Tensor:
        """Returns this process's share of the loss and the gradient norm, on the device.

        `labels` counts those of every process. A step whose norm is not finite changes no weight.
        """
        self.optimizer.zero_grad()
        shares = []
        for part, batch in zip(self._parts, batches, strict=True):
            self._seed(step, part)
            with self.parallel.accumulating(last=part == self._parts[-1]):
                with self._autocast():
                    share = self.parallel.run(batch.loss).float() * (batch.labels / max(labels, 1))
                self.scaler.scale(share * self.team.size).backward()  # the processes' gradients are averaged
            shares.append(share.detach())
        self.parallel.finish_gradients()
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.rate(step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        assert self.optimizer.grad_norm is not None
        return torch.stack([torch.stack(shares).sum(), self.optimizer.grad_norm])

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        self.job.model.eval()
        metrics = self.parallel.run(self.job.evaluate)
        self.job.model.train()
        return {name: float(value) for name, value in metrics.items()}

    @torch.no_grad()
    def culprit(self) -> str:
        """The first weight that is not finite, or else the last gradient, which is nearest the cause."""
        suspects = [
            *((f"the weight {name}", x) for name, x in self.job.model.named_parameters()),
            *((f"the gradient of {name}", x.grad) for name, x in reversed(self.trained.items())),
        ]
        found = (name for name, x in suspects if x is not None and not gathered(x).isfinite().all())
        return next(found, "the gradients' norm")

    def tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, by name. Writing into these tensors restores it."""
        tensors = {f"buffer/{name}": x for name, x in self.job.model.named_buffers()}
        for name, parameter in self.trained.items():
            state: dict[str, Any] = self.optimizer.state[parameter]
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state |= {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
            tensors |= {f"{key}/{name}": x.detach() for key, x in {"weight": parameter, **state}.items()}
        return tensors

    def _autocast(self) -> torch.autocast:
        enabled, cached = self.dtype != torch.float32, not self.settings.cuda_graph
        return torch.autocast(self.team.device.type, self.dtype, enabled, cache_enabled=cached)

    def _capture(self) -> None:
        # A replay overwrites the gradients of the one before it, so they cannot be accumulated.
        if (
            self.job.capture is None
            or self.team.device.type != "cuda"
            or self.team.launched
            or self._parts[1:]
        ):
            raise ValueError("--cuda-graph is for pretraining GPT on one GPU, with --accumulate 1")
        self.job.model.train()
        with self._autocast():
            self.job.capture()

    def _seed(self, step: int, part: int) -> None:
        """Dropout depends on the position in the run alone, so checkpoints need no generator's state."""
        seed = int(np.random.SeedSequence(self.settings.seed, spawn_key=(step, part)).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.team.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
