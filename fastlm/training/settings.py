"""What the training loop can be told, and its learning-rate schedule."""

import math
from dataclasses import asdict, dataclass
from typing import Any

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
DECAYS = ("cosine", "linear")
_WARM_UP_SHARE = 0.05
# A resumed run may change these.
_INCIDENTAL = ("accumulate", "cuda_graph", "device", "eval_every", "log_every", "save_every", "progress")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is also the command line's option of that name, where it has one."""

    steps: int
    learning_rate: float  # at its peak
    warmup_steps: int | None = None  # 5% of the steps
    decay: str = "cosine"
    final_rate: float = 0.1  # the last step's share of the peak rate
    weight_decay: float = 0.1  # of matrices; never of biases and gains
    betas: tuple[float, float] = (0.9, 0.99)
    max_grad_norm: float = 1.0
    accumulate: int | None = None  # pieces into which each process cuts its share of a step's batch
    seed: int = 0
    precision: str = "auto"  # of the products; weights stay in float32
    device: str | None = None  # a GPU if there is one
    fsdp: bool = False
    cuda_graph: bool = False
    eval_every: int | None = None  # steps; None for a fifth of the run
    log_every: int = 10
    save_every: int | None = None  # steps; None for five minutes
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("steps", "accumulate", "eval_every", "log_every", "save_every"):
            self._require_range(name, 1, math.inf)
        for name in ("warmup_steps", "learning_rate", "weight_decay", "final_rate"):
            self._require_range(name, 0, math.inf)
        self._require_range("seed", 0, 2**64)
        for name in ("learning_rate", "max_grad_norm"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        for name, choices in (("precision", PRECISIONS), ("decay", DECAYS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")

    def _require_range(self, name: str, least: int, limit: float) -> None:
        value = getattr(self, name)
        if value is not None and not least <= value < limit:
            raise ValueError(f"{name} must be at least {least} and below {limit}, not {value}")

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0: a linear rise, then the decay."""
        warm_up = math.ceil(_WARM_UP_SHARE * self.steps) if self.warmup_steps is None else self.warmup_steps
        if step < warm_up:
            return self.learning_rate * (step + 1) / warm_up
        passed = (step - warm_up) / (self.steps - warm_up)
        left = (1 + math.cos(math.pi * passed)) / 2 if self.decay == "cosine" else 1 - passed
        return self.learning_rate * (self.final_rate + (1 - self.final_rate) * left)

    def micro_batches(self, processes: int) -> int:
        """How many each process runs a step."""
        return self.accumulate or 1

    def identity(self) -> dict[str, Any]:
        """The fields that a resumed run must share with the run it continues."""
        return {name: value for name, value in asdict(self).items() if name not in _INCIDENTAL}
