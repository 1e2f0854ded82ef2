"""Named sizes, each with a schedule that suits it."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fastlm.models.elmo_config import SIZES as ELMO_SIZES
from fastlm.training.settings import Settings

_MICRO_BATCH_TOKENS = 16_384


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    batch_size: int  # rows a step, over all processes
    length: int  # tokens a row
    tokenizer: str | None = None  # a kind or a model to take it from; None for the model's usual kind
    vocab_size: int = 2048
    samples: int = 8192  # of ELMo's sampled softmax, which serves vocabularies of over twice as many words
    neighbours: bool = False  # whether a new BERT starts with heads that attend to neighbouring tokens
    model: dict[str, Any] = field(default_factory=dict)  # fields of the model's config

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("batch_size", 1), ("length", 5), ("vocab_size", 8), ("samples", 1)):
            self._require_range(name, least, 2**24)

    def micro_batches(self, processes: int) -> int:
        """Unless told, as few as keep each to a size that fits in memory."""
        rows = max(1, _MICRO_BATCH_TOKENS // self.length)
        return self.accumulate or max(1, math.ceil(self.batch_size // processes / rows))


def _recipe(steps: int, rows: int, length: int, rate: float, words: int, **model: Any) -> Recipe:
    return Recipe(
        steps=steps, batch_size=rows, length=length, learning_rate=rate, vocab_size=words, model=model
    )


def _characters(steps: int, rows: int, length: int, **model: Any) -> Recipe:
    """nanoGPT's settings for Shakespeare."""
    recipe = _recipe(steps, rows, length, 1e-3, 256, bias=False, activation="gelu", **model)
    return replace(recipe, tokenizer="characters", warmup_steps=100)


def _gpt2(rate: float, width: int, layers: int) -> Recipe:
    return _recipe(100_000, 512, 1024, rate, 50_257, width=width, layers=layers, heads=width // 64)


def _bert(width: int, layers: int) -> Recipe:
    recipe = _recipe(1_000_000, 256, 512, 1e-4, 30_522, width=width, layers=layers, heads=width // 64)
    return replace(recipe, decay="linear", final_rate=0.0, weight_decay=0.01, betas=(0.9, 0.999))


def _small_bert(
    steps: int, rows: int, length: int, rate: float, words: int, width: int, layers: int
) -> Recipe:
    spread = 0.02 * math.sqrt(768 / width)  # gives the activations that BERT-base starts with
    recipe = _recipe(steps, rows, length, rate, words, width=width, layers=layers, heads=4, init_std=spread)
    return replace(recipe, neighbours=True)


def _elmo(size: str) -> Recipe:
    shape = {name: value for name, value in asdict(ELMO_SIZES[size]).items() if name != "vocab_size"}
    return _recipe(1_000_000, 384, 20, 1e-3, 793_471, **shape)


_FILTERS = ((1, 32), (2, 32), (3, 64), (4, 128))
_GPT1: dict[str, Any] = {"family": "openai-gpt", "width": 768, "layers": 12, "heads": 12}

# "tiny" is sized so that `fastlm demo`, which runs all three, takes about two minutes on two cores.
SIZES = {
    "elmo": {
        "tiny": _recipe(400, 32, 20, 5e-3, 2048, hidden_size=256, projection_size=64, filters=_FILTERS),
        "mini": _recipe(5000, 64, 20, 3e-3, 20_000, hidden_size=512, projection_size=128, filters=_FILTERS),
        "small": _elmo("small"),
        "medium": _elmo("medium"),
        "original": _elmo("original"),
    },
    "gpt": {
        "tiny": _recipe(500, 8, 128, 3e-3, 2048, width=128, layers=2, heads=4),
        "mini": _recipe(5000, 16, 256, 1.5e-3, 8192, width=256, layers=4, heads=4),
        "char-small": _characters(2000, 12, 64, width=128, layers=4, heads=4, dropout=0.0),
        "char-large": _characters(5000, 64, 256, width=384, layers=6, heads=6, dropout=0.2),
        "original": _recipe(1_000_000, 64, 512, 2.5e-4, 40_478, **_GPT1),
        "base": _gpt2(6e-4, 768, 12),
        "medium": _gpt2(3e-4, 1024, 24),
        "large": _gpt2(2.5e-4, 1280, 36),
        "xl": _gpt2(2e-4, 1600, 48),
    },
    "bert": {
        "tiny": _small_bert(600, 24, 64, 2.5e-3, 2048, width=128, layers=2),
        "mini": _small_bert(10_000, 32, 128, 7e-4, 8192, width=256, layers=4),
        "base": _bert(768, 12),
        "large": _bert(1024, 24),
    },
}
# For going on from a trained model, which brings its own shape, and cuts `length` to its own limit.
ONWARD = {
    "elmo": _recipe(1000, 32, 20, 3e-4, 20_000),
    "gpt": _recipe(1000, 8, 256, 5e-5, 2048),
    "bert": _recipe(1000, 16, 128, 5e-5, 2048),
}


def choose(kind: str, size: str | None, onward: bool, options: dict[str, Any]) -> Recipe:
    """The recipe of a size, with the options that are not None in place of its fields."""
    if kind not in SIZES:
        raise ValueError(f"cannot train {kind!r}; choose from {', '.join(SIZES)}")
    options = {name: value for name, value in options.items() if value is not None}
    if onward and (size or "tokenizer" in options):
        raise ValueError("--from brings its own size and tokenizer; leave out --size and --tokenizer")
    if size is not None and size not in SIZES[kind]:
        raise ValueError(f"{kind} has no size {size!r}; choose from {', '.join(SIZES[kind])}")
    recipe = ONWARD[kind] if onward else SIZES[kind][size or "tiny"]
    return replace(recipe, **options | {"model": recipe.model | options.get("model", {})})
