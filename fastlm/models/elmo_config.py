"""The shape of an ELMo, and the published sizes."""

from dataclasses import dataclass

PUBLISHED_FILTERS = ((1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024))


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
        for name in ("hidden_size", "projection_size", "layers", "character_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"ELMo's {name} must be positive, not {getattr(self, name)}")
        if self.max_characters < 3:
            raise ValueError(f"ELMo's max_characters must be at least 3, not {self.max_characters}")
        if not self.filters or not all(0 < w <= self.max_characters and n > 0 for w, n in self.filters):
            raise ValueError(
                f"ELMo's filters must be (width, count) pairs with widths from 1 to {self.max_characters}, "
                f"not {self.filters}"
            )


SIZES = {
    "small": ELMoConfig(),
    "medium": ELMoConfig(hidden_size=2048, projection_size=256),
    "original": ELMoConfig(hidden_size=4096, projection_size=512, highways=2),
}
