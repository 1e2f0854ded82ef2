"""The shape of an ELMo, and the published sizes."""

import math
from dataclasses import dataclass

from fastlm.models.config import LARGEST_SIZE, require_number

PUBLISHED_FILTERS = ((1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024))
_MOST_MODULES = 256  # each is built before the weights can show that the count is wrong
_RANGES = {
    "hidden_size": (1, LARGEST_SIZE),
    "projection_size": (1, LARGEST_SIZE),
    "character_size": (1, LARGEST_SIZE),
    "vocab_size": (0, LARGEST_SIZE),
    "layers": (1, _MOST_MODULES),
    "highways": (0, _MOST_MODULES),
    "max_characters": (3, 1024),
}


@dataclass
class ELMoConfig:
    """The defaults are ELMo Small's."""

    hidden_size: int = 1024
    projection_size: int = 128
    layers: int = 2
    cell_clip: float | None = 3.0
    proj_clip: float | None = 3.0
    skip_connections: bool = True
    character_size: int = 16
    filters: tuple[tuple[int, int], ...] = PUBLISHED_FILTERS  # (width, count)
    highways: int = 1
    activation: str = "relu"
    max_characters: int = 50  # slots a word, its two markers included
    dropout: float = 0.1
    vocab_size: int = 0  # words that the softmax predicts; the published files have no softmax
    warm_start: bool = False  # start from a stored state rather than from zeros

    def __post_init__(self) -> None:
        self.filters = tuple((width, count) for width, count in self.filters)
        if self.activation not in ("relu", "tanh"):
            raise ValueError(f"ELMo's activation must be 'relu' or 'tanh', not {self.activation!r}")
        for name, (low, high) in _RANGES.items():
            require_number(name, getattr(self, name), int, low, high)
        for name in ("cell_clip", "proj_clip"):
            require_number(name, getattr(self, name), int | float | None, 0, math.inf)
        require_number("dropout", self.dropout, int | float, 0, 1)
        require_number("the number of filters' widths", len(self.filters), int, 1, _MOST_MODULES)
        for width, count in self.filters:
            require_number("the width of filters", width, int, 1, self.max_characters)
            require_number("the count of filters", count, int, 1, LARGEST_SIZE)


SIZES = {
    "small": ELMoConfig(),
    "medium": ELMoConfig(hidden_size=2048, projection_size=256),
    "original": ELMoConfig(hidden_size=4096, projection_size=512, highways=2),
}
