"""What a fine-tuned model was taught. It is saved with the model."""

from dataclasses import dataclass

KINDS = ("classification", "pairs", "similarity", "regression", "choice", "tagging", "span")


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: str
    texts: tuple[str, ...]  # columns: the text or two; a choice's context; the words; question and context
    choices: tuple[str, ...] = ()  # columns, or one that holds lists
    label: str  # the column to predict
    labels: tuple[str, ...] = ()  # names of the classes, tags or choices; none for numbers and spans
    max_length: int = 0  # tokens in one pass
    delimiters: tuple[int, ...] = ()  # GPT's start, delimiter and extract tokens
    offset: float = 0.0  # a predicted number is offset + scale * the head's output
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"--task must be one of {', '.join(KINDS)}, not {self.kind!r}")
        for name in ("texts", "choices", "labels", "delimiters"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def numeric(self) -> bool:
        return not self.labels and self.kind != "span"

    @property
    def classifies(self) -> bool:
        return bool(self.labels) and self.kind not in ("choice", "tagging")

    @property
    def head(self) -> str:
        """Its kind, as `set_task` names it."""
        return {"tagging": "token", "span": "span"}.get(self.kind, "sequence")

    @property
    def outputs(self) -> tuple[str, ...]:
        """What the head scores."""
        if self.kind == "choice" or (self.numeric and self.label.isdecimal()):
            return ("score",)
        return (self.label,) if self.numeric else self.labels

    def describe(self) -> str:
        inputs = " and ".join(map(repr, self.texts + self.choices))
        names = ", ".join(self.labels[:8]) + (", ..." if len(self.labels) > 8 else "")
        labels = f" ({len(self.labels)} labels: {names})" if names else ""
        return f"{self.kind}: from column {inputs}, predict column {self.label!r}{labels}"
