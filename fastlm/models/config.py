"""The sizes and options of GPT and BERT."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

from fastlm.models.families import FAMILIES

TASKS = ("sequence", "token", "span")
PROBLEMS = ("regression", "single_label_classification", "multi_label_classification")
LARGEST_SIZE = 2**24


def require_number(name: str, value: Any, kind: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not (value is None or low <= value <= high):
        raise ValueError(f"{name} must be a number from {low} to {high:,}, not {value!r}")


@dataclass(kw_only=True)
class TransformerConfig:
    """What GPT and BERT have in common. docs/models.md describes each field."""

    family: str
    vocab_size: int
    max_length: int
    width: int = 768
    layers: int = 12
    heads: int = 12
    inner_width: int | None = None
    activation: str = "gelu"
    eps: float = 1e-5
    bias: bool = True
    dropout: float = 0.1
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    head_dropout: float | None = None
    init_std: float = 0.02
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | list[int] | None = None
    lm_head: bool = True
    tie_embeddings: bool = True
    task: str | None = None
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    extra: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    families: ClassVar[tuple[str, ...]]
    # transformers' Trainer gathers every other output as a prediction.
    keys_to_ignore_at_inference: ClassVar[list[str]] = [
        "last_hidden_state",
        "hidden_states",
        "next_token_logits",
        "pooler_output",
    ]

    def __post_init__(self) -> None:
        for name in ("vocab_size", "max_length", "width", "layers", "heads"):
            require_number(name, getattr(self, name), int, 1, LARGEST_SIZE)
        require_number("inner_width", self.inner_width, int | None, 1, LARGEST_SIZE)
        require_number("pad_id", self.pad_id, int | None, -1, self.vocab_size - 1)
        # Small models often keep GPT-2's two ids, outside their own vocabulary.
        require_number("bos_id", self.bos_id, int | None, -1, LARGEST_SIZE)
        for token in self.eos_id if isinstance(self.eos_id, list) else [self.eos_id]:
            require_number("eos_id", token, int | None, -1, LARGEST_SIZE)
        for name in ("dropout", "eps", "init_std"):
            require_number(name, getattr(self, name), int | float, 0, 1)
        for name in ("attention_dropout", "embedding_dropout", "head_dropout"):
            require_number(name, getattr(self, name), int | float | None, 0, 1)
        for name in (option.name for option in fields(self) if option.type is bool):
            self._require_choice(name, (True, False))
        self._require_choice("family", self.families)
        family = FAMILIES[self.family]
        self._require_choice("activation", tuple(dict.fromkeys(family.activations.values())))
        for name, value in family.fixed.items():
            if getattr(self, name) != value:
                raise ValueError(f"the {self.family} family needs {name}={value}")
        self._require_choice("task", (None, *TASKS))
        self._require_choice("problem_type", (None, *PROBLEMS))
        self.labels = tuple(self.labels)
        if self.task in ("sequence", "token") and not self.labels:
            raise ValueError(f"a {self.task} head needs its label names")

    def rate(self, dropout: float | None) -> float:
        """One of the special dropout rates, which default to `dropout`."""
        return self.dropout if dropout is None else dropout

    # transformers' Trainer and its loggers call these three on any model's config.
    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def get_text_config(self) -> "TransformerConfig":
        return self

    def _require_choice(self, name: str, choices: tuple[object, ...]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")


@dataclass(kw_only=True)
class GPTConfig(TransformerConfig):
    """The defaults are GPT-2 124M's. The family "openai-gpt" is the original, post-norm GPT."""

    families = ("gpt2", "openai-gpt")
    family: str = "gpt2"
    vocab_size: int = 50257
    max_length: int = 1024
    activation: str = "gelu_tanh"
    scale_by_width: bool = True
    scale_by_depth: bool = False


@dataclass(kw_only=True)
class BERTConfig(TransformerConfig):
    """The defaults are BERT-base's, with both pretraining heads."""

    families = ("bert", "roberta", "xlm-roberta", "distilbert")
    family: str = "bert"
    vocab_size: int = 30522
    max_length: int = 512
    eps: float = 1e-12
    pad_id: int | None = 0
    segments: int = 2
    pooler: bool = True
    next_sentence_head: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("segments", self.segments, int, int(self.family != "distilbert"), LARGEST_SIZE)
        if self.next_sentence_head and self.family != "bert":
            raise ValueError(f"{self.family} has no next-sentence head")
        if not self.pooler and (self.next_sentence_head or self.task == "sequence"):
            raise ValueError("next-sentence and sequence heads need the pooler")

    @property
    def first_position(self) -> int:
        """RoBERTa numbers its positions from just after the padding id."""
        return (self.pad_id or 0) + 1 if "roberta" in self.family else 0
