"""What the tasks return. `start` and `end` count characters, so `text[start:end]` is the part meant."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Classification:
    """The likeliest label and its probability. From a head with one output, `score` is that number."""

    label: str
    score: float
    scores: dict[str, float] = field(repr=False)  # of every label


@dataclass(frozen=True)
class Entity:
    label: str
    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Answer:
    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float


@dataclass(frozen=True)
class Edit:
    """`score` is the replacement's probability in that place."""

    word: str
    replacement: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Correction:
    text: str
    edits: list[Edit]


@dataclass(frozen=True)
class WordVectors:
    words: list[str]
    spans: list[tuple[int, int]]
    vectors: Tensor  # (words, width)


class TruncationWarning(UserWarning):
    """`count` texts were longer than the model's `limit` of tokens, and lost their ends."""

    def __init__(self, count: int, limit: int) -> None:
        super().__init__(count, limit)
        self.count, self.limit = count, limit

    def __str__(self) -> str:
        texts = "1 text was" if self.count == 1 else f"{self.count:,} texts were"
        return f"{texts} cut to the model's limit of {self.limit} tokens"
