"""Translation between our configs and weights and transformers', by the tables in families.py."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastlm.models.checkpoint import Weights
from fastlm.models.config import TASKS, BERTConfig, GPTConfig, TransformerConfig
from fastlm.models.families import FAMILIES, REQUIRED, Family

# A model without biases is saved with zeros for them, which transformers needs. The mark lies in the weights
# file and not in the config, which transformers would carry over after training those zeros away.
NO_BIAS = "fastlm_no_bias"
_REWRITTEN = ("architectures", "id2label", "label2id", "_num_labels", "num_labels", "dtype", "torch_dtype")


class Source:
    """A checkpoint's weights, under names that no longer depend on its age or on whether it has a head."""

    def __init__(self, weights: Weights, family: Family) -> None:
        self.weights, self.family = weights, family
        self.names = {self._plain(name): name for name in weights}
        # An untied output layer has a bias of its own, and transformers then ignores the other.
        if "output_bias" in family.heads and (own := self.names.get(family.heads["output"] + ".bias")):
            self.names[family.heads["output_bias"]] = own

    def _plain(self, name: str) -> str:
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        return name.removeprefix(self.family.prefix)

    def shape(self, name: str) -> tuple[int, ...] | None:
        stored = self.names.get(self._plain(name))
        return None if stored is None else self.weights.shapes[stored]

    def read(self, name: str) -> Tensor:
        return self.weights[self.names[self._plain(name)]]

    def module_shape(self, module: str, task: str | None = None) -> tuple[int, ...] | None:
        """The shape of one of our modules' weight, if the checkpoint has it."""
        names = their_names(f"{module}.weight", self.family, task)
        return self.shape(names[0]) if names else None

    def has_own_output(self) -> bool:
        """Whether an output matrix is stored that differs from the embeddings, whatever the config says."""
        output, tokens = (their_names(f"{m}.weight", self.family, None)[0] for m in ("output", "tokens"))
        return bool(self.shape(output) and self.shape(tokens)) and not self.read(output).equal(
            self.read(tokens)
        )


def their_names(name: str, family: Family, task: str | None) -> list[str]:
    """The weights that make up our parameter `name`; none if the family has no such module."""
    module, dot, rest = name.partition(".")
    if module == "blocks":
        layer, part, kind = rest.split(".")
        return [
            f"{family.prefix}{family.block_prefix}.{layer}.{p}.{kind}" for p in family.block[part].split()
        ]
    if head := family.heads.get(f"{task}:{module}", family.heads.get(module)):
        return [head + dot + rest]
    return [family.prefix + family.backbone[module] + dot + rest] if module in family.backbone else []


def family_of(theirs: Mapping[str, Any], kind: type[TransformerConfig]) -> Family:
    """The checkpoint's family, provided that `kind` implements it and every option that it sets."""
    name = theirs.get("model_type")
    if name not in kind.families:
        raise ValueError(f"model_type is {name!r}; this class loads {', '.join(kind.families)}")
    required = REQUIRED | ({"is_decoder": False} if kind is BERTConfig else {})
    for key, value in required.items():
        if theirs.get(key) not in (None, value):
            raise ValueError(f"the option {key}={theirs[key]!r} is not implemented")
    if theirs.get("is_causal", kind is GPTConfig) != (kind is GPTConfig):
        raise ValueError(f"the option is_causal={theirs['is_causal']!r} is not implemented")
    return FAMILIES[name]


def import_config(theirs: dict[str, Any], source: Source, kind: type[TransformerConfig]) -> TransformerConfig:
    family = source.family
    fields = family.fixed | {
        ours: theirs.get(key, default) for ours, (key, default) in family.options.items()
    }
    activation = str(fields["activation"])
    if activation not in family.activations:
        raise ValueError(f"the option {family.options['activation'][0]}={activation!r} is not implemented")
    if source.has_own_output():
        fields["tie_embeddings"] = False
    fields |= _find_heads(theirs, source, kind)
    if fields["task"] in family.head_dropout:
        fields["head_dropout"] = theirs.get(*family.head_dropout[fields["task"]])
    fields |= {"activation": family.activations[activation], "bias": NO_BIAS not in source.weights.metadata}
    extra = {key: value for key, value in theirs.items() if key not in _REWRITTEN}
    config = kind(family=theirs["model_type"], extra=extra, **fields)
    if config.layers > len(source.weights):
        raise ValueError(f"the config gives {config.layers:,} layers to {len(source.weights)} weights")
    spare = their_names(f"blocks.{config.layers}.up.weight", family, None)[0]
    if source.shape(spare):
        raise ValueError(f"the config gives {config.layers} layers, but the weights go on to {spare}")
    if isinstance(config, BERTConfig):
        return replace(config, max_length=config.max_length - config.first_position)
    return config


def _find_heads(theirs: dict[str, Any], source: Source, kind: type[TransformerConfig]) -> dict[str, Any]:
    """The heads that the checkpoint really holds. Only its class tells a tagger from a classifier."""
    classes = source.family.classes
    declared = theirs.get("architectures") or []
    if not isinstance(declared, list) or any(name not in classes.values() for name in declared):
        raise ValueError(f"the architecture {declared} is not implemented")
    task = next((task for task in TASKS if classes[task] in declared), None)
    shape = source.module_shape("task_head", task) if task else None
    heads: dict[str, Any] = {"task": task if shape else None}
    if shape and task != "span":
        heads["labels"] = _label_names(theirs, shape[0] if shape[1:] > (0,) else 0)
    if kind is GPTConfig:
        tied = theirs.get("tie_word_embeddings", True)
        return heads | {"lm_head": bool(tied or source.module_shape("output"))}
    if shape:  # some taggers' files still hold a pooler, which would never get a gradient
        return heads | {"lm_head": False, "pooler": task == "sequence", "next_sentence_head": False}
    modules = {"lm_head": "lm_dense", "pooler": "pooler", "next_sentence_head": "next_sentence"}
    return heads | {key: bool(source.module_shape(module)) for key, module in modules.items()}


def _label_names(theirs: dict[str, Any], count: int) -> tuple[str, ...]:
    names = theirs.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
    if not isinstance(names, dict) or set(names) != {str(i) for i in range(count)}:
        raise ValueError(f"id2label does not name the {count} outputs of the head")
    return tuple(str(names[str(i)]) for i in range(count))


def export_config(config: TransformerConfig, dtype: torch.dtype) -> dict[str, Any]:
    family = FAMILIES[config.family]
    fields: dict[str, Any] = vars(config) | {
        "attention_dropout": config.rate(config.attention_dropout),
        "embedding_dropout": config.rate(config.embedding_dropout),
        "activation": next(key for key, ours in family.activations.items() if ours == config.activation),
    }
    head = "lm" if config.lm_head else "none"
    if isinstance(config, BERTConfig):
        fields["max_length"] += config.first_position
        fields["inner_width"] = config.inner_width or 4 * config.width
        if config.next_sentence_head:
            head = "both" if config.lm_head else "next"
    theirs = config.extra | {
        "model_type": config.family,
        "architectures": [family.classes[config.task or head]],
    }
    if config.task in family.head_dropout:
        key, default = family.head_dropout[config.task]
        theirs[key] = config.head_dropout if default is None else config.rate(config.head_dropout)
    theirs |= {key: fields[ours] for ours, (key, _) in family.options.items()}
    if config.labels:
        theirs["id2label"] = dict(enumerate(config.labels))
        theirs["label2id"] = {label: i for i, label in enumerate(config.labels)}
    return theirs | {"dtype": str(dtype).removeprefix("torch.")}


def import_weights(
    wanted: Mapping[str, Tensor], source: Source, task: str | None, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Read a tensor for each of `wanted`, one at a time, having checked every shape first."""
    names = {ours: their_names(ours, source.family, task) for ours in wanted}
    for ours, parts in names.items():
        shape = tuple(_split(ours, wanted[ours], len(parts), source.family)[0].shape)
        for name in parts:
            if source.shape(name) is None:
                raise ValueError(f"the checkpoint lacks the weight {name}")
            if source.shape(name) != shape:
                raise ValueError(f"{name} has shape {source.shape(name)}, but the config asks for {shape}")
    state = {ours: torch.empty(like.shape, device=device, dtype=dtype) for ours, like in wanted.items()}
    for ours, parts in names.items():
        for name, target in zip(parts, _split(ours, state[ours], len(parts), source.family), strict=True):
            tensor = source.read(name)
            if not tensor.is_floating_point():
                raise ValueError(f"{name} holds {tensor.dtype}; quantised checkpoints are not implemented")
            target.copy_(tensor)
    return state


def export_weights(state: Mapping[str, Tensor], config: TransformerConfig) -> dict[str, Tensor]:
    family = FAMILIES[config.family]
    tensors: dict[str, Tensor] = {}
    for ours, tensor in state.items():
        parts = their_names(ours, family, config.task)
        tensors |= dict(zip(parts, _split(ours, tensor, len(parts), family), strict=True))
    if "output.weight" in state and "output_bias" in state:  # untied, transformers keeps two biases
        tensors.setdefault(family.heads["output"] + ".bias", state["output_bias"].clone())
    return tensors


def _split(name: str, tensor: Tensor, parts: int, family: Family) -> list[Tensor]:
    """Views of our parameter, laid out as the checkpoint stores it."""
    flip = family.transposed and name.startswith("blocks.")
    return [part.t() if flip else part for part in tensor.chunk(parts)]
