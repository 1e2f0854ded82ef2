"""Sizes and schedules."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    length: int  # tokens a row
    learning_rate: float  # at its peak
    vocab_size: int = 2048
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    model: dict[str, Any] = field(default_factory=dict)  # fields of the model's config

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("batch_size", 1), ("length", 5)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}")


_ELMO = {"hidden_size": 256, "projection_size": 64, "filters": ((1, 32), (2, 32), (3, 64), (4, 128))}
_TRANSFORMER = {"width": 128, "layers": 2, "heads": 4}

# Sized so that `fastlm demo`, which runs all three, takes about two minutes on two cores.
RECIPES = {
    "elmo": Recipe(steps=400, batch_size=32, length=20, learning_rate=5e-3, model=_ELMO),
    "gpt": Recipe(steps=500, batch_size=8, length=128, learning_rate=3e-3, model=_TRANSFORMER),
    "bert": Recipe(steps=600, batch_size=24, length=64, learning_rate=1.5e-3, model=_TRANSFORMER),
}
