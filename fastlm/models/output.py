"""What GPT and BERT return."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

FIELDS = (
    "loss",
    "logits",
    "next_token_logits",
    "next_sentence_logits",
    "start_logits",
    "end_logits",
    "pooler_output",
    "last_hidden_state",
    "hidden_states",
)


class Deferred:
    """A result that is computed when first read, in the gradient and autocast modes of the model's call."""

    def __init__(self, compute: Callable[[], Tensor], weights: Sequence[Tensor]) -> None:
        self.compute, self.weights, self.versions = compute, weights, _versions(weights)
        kind = weights[0].device.type
        self.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self.grad = torch.is_grad_enabled()

    def __call__(self) -> Tensor:
        if _versions(self.weights) != self.versions:
            raise RuntimeError(
                "the weights have changed since the call; read its outputs before updating them"
            )
        with torch.set_grad_enabled(self.grad), torch.autocast(*self.autocast):
            return self.compute()

    def __repr__(self) -> str:
        return "<computed when read>"


def _versions(weights: Sequence[Tensor]) -> list[int]:
    return [weight._version for weight in weights if not weight.is_inference()]


def defer(compute: Callable[[], Tensor], *weights: Tensor) -> Deferred | Tensor:
    """`weights` are those that `compute` may read. A compiled graph computes the result at once."""
    return compute() if torch.compiler.is_compiling() else Deferred(compute, weights)


class Output(dict[str, Any]):
    """Results by attribute or by key. One that the call did not produce is None as an attribute."""

    missing_heads: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if isinstance(value, Deferred):
            value = self[name] = value()
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"a model's output has no {name!r}")
        if name in self.missing_heads:
            raise ValueError(f"this model has no trained head for {name}")
        return self[name] if name in self else None  # noqa: SIM401

    # dict's own versions of these would hand out a Deferred; so would dict(output), but for __iter__.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()


# FSDP finds the tensors to hook through this.
_pytree.register_pytree_node(
    Output,
    lambda output: (list(dict.values(output)), list(output)),
    lambda values, names: Output(zip(names, values, strict=True)),
)
