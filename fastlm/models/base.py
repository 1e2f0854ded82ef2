"""What GPT and BERT share: embeddings, a stack of blocks, heads and checkpoints."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from fastlm.models import checkpoint, convert
from fastlm.models.config import TransformerConfig
from fastlm.models.families import FAMILIES
from fastlm.models.inputs import IGNORED, pack_integers, within
from fastlm.models.losses import Count, class_loss, sequence_loss, share, span_loss
from fastlm.models.output import Output
from fastlm.nn.linear import Linear
from fastlm.nn.packing import Packing, move
from fastlm.nn.transformer import TransformerBlock
from fastlm.ops.cross_entropy import linear_cross_entropy
from fastlm.ops.dropout import dropout
from fastlm.ops.linear import linear

Model = TypeVar("Model", bound="Transformer")


def embedding(rows: int, width: int, padding: int | None = None) -> nn.Embedding:
    """An embedding table that is yet to be filled."""
    return nn.Embedding(rows, width, padding, _weight=torch.empty(rows, width))


class Transformer(nn.Module):
    config_class: ClassVar[type[TransformerConfig]]
    config: TransformerConfig
    tokens: nn.Embedding
    positions: nn.Embedding
    accepts_loss_kwargs = True  # transformers' Trainer then passes num_items_in_batch

    def __init__(self, config: TransformerConfig | None = None, **options: Any) -> None:
        super().__init__()
        if config is not None and not isinstance(config, self.config_class):
            raise TypeError(f"expected a {self.config_class.__name__}, not {type(config).__name__}")
        self.config = self.config_class(**options) if config is None else replace(config, **options)
        self.companions: dict[str, bytes] = {}  # the tokenizer's files, which save_pretrained writes too
        self._build()
        if not self.tokens.weight.is_meta:
            self.reset_parameters()

    def _build(self) -> None:
        config = self.config
        self.blocks = nn.ModuleList(self._block(layer) for layer in range(config.layers))
        untied = config.lm_head and not config.tie_embeddings
        self.output = Linear(config.width, config.vocab_size, bias=False) if untied else None
        self.output_bias: nn.Parameter | None = None
        self.task_head = self._task_head()

    def _block(self, layer: int, **options: Any) -> TransformerBlock:
        config = self.config
        sizes = (config.width, config.heads, config.inner_width)
        options |= {"bias": config.bias, "attention_dropout": config.attention_dropout}
        return TransformerBlock(*sizes, config.dropout, config.activation, config.eps, **options)

    def _task_head(self, bias: bool = True) -> Linear | None:
        config = self.config
        outputs = 2 if config.task == "span" else len(config.labels)
        return Linear(config.width, outputs, bias) if config.task else None

    def reset_parameters(self) -> None:
        self.apply(self._initialise)

    @torch.no_grad()
    def _initialise(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.normal_(std=self.config.init_std)
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0
        if isinstance(module, nn.LayerNorm):
            module.weight.fill_(1)
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("bias"):
                parameter.zero_()

    @property
    def device(self) -> torch.device:
        return self.positions.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.positions.weight.dtype

    @classmethod
    def from_pretrained(
        cls: type[Model],
        name: str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Model:
        """Load a Hub model or a folder, in evaluation mode. `options` replace fields of its config."""
        folder = checkpoint.resolve(name)
        theirs = checkpoint.read_config(folder)
        if "dropout" in options:
            options = dict.fromkeys(("attention_dropout", "embedding_dropout", "head_dropout")) | options
        try:
            family = convert.family_of(theirs, cls.config_class)
            source = convert.Source(checkpoint.Weights(folder), family)
            config = convert.import_config(theirs, source, cls.config_class)
            with torch.device("meta"):
                model = cls(config, **options)
            target = torch.get_default_device() if device is None else torch.device(device)
            state = convert.import_weights(model.state_dict(), source, model.config.task, target, dtype)
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from error
        model.load_state_dict(state, assign=True)
        model.companions = checkpoint.read_companions(folder)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str], state: dict[str, Tensor] | None = None) -> None:
        """Write a folder that fastlm and transformers load. `state` stands in for a sharded model's own."""
        with torch.device("meta"):
            layout = type(self)(self.config, bias=True).state_dict()
        state = dict(self.state_dict() if state is None else state)
        for name, like in layout.items():
            if name.endswith("bias") and not self.config.bias:
                state.setdefault(name, torch.zeros(like.shape, dtype=self.dtype))
        if unknown := state.keys() ^ layout.keys():
            raise ValueError(f"the weights do not fit the model's config: {', '.join(sorted(unknown)[:3])}")
        config = convert.export_config(self.config, self.dtype)
        metadata = {} if self.config.bias else {convert.NO_BIAS: "true"}
        checkpoint.write(
            folder, config, convert.export_weights(state, self.config), self.companions, metadata
        )

    def set_task(
        self: Model, task: str, labels: Sequence[str] = (), problem_type: str | None = None
    ) -> Model:
        """Put a new, untrained head on the model: "sequence", "token" or "span". Returns the model."""
        key, default = FAMILIES[self.config.family].head_dropout.get(task, ("", None))
        self.config = replace(
            self.config,
            task=task,
            labels=tuple(labels),
            problem_type=problem_type,
            head_dropout=self.config.extra.get(key, default) if self.config.dropout else None,
        )
        self.task_head = self._fresh(self._task_head())
        return self

    def _fresh(self, layer: Any) -> Any:
        return layer.to(self.device, self.dtype).train(self.training).apply(self._initialise)

    @torch.no_grad()
    def add_tokens(self, count: int) -> range:
        """Grow the vocabulary by `count` untrained tokens, and return their ids. Make the optimizer after."""
        old = self.config.vocab_size
        if count < 0:
            raise ValueError(f"cannot add {count} tokens")
        self.config = replace(self.config, vocab_size=old + count)

        def grown(table: Tensor) -> nn.Parameter:
            # Rows near the mean leave the predictions for the old tokens almost as they were.
            noise = table.new_empty(count, *table.shape[1:]).normal_(std=self.config.init_std)
            return nn.Parameter(torch.cat([table, table.mean(0) + noise]), table.requires_grad)

        self.tokens.weight, self.tokens.num_embeddings = grown(self.tokens.weight), old + count
        if self.output is not None:
            self.output.weight, self.output.out_features = grown(self.output.weight), old + count
        if self.output_bias is not None:
            self.output_bias = grown(self.output_bias)
        return range(old, old + count)

    def gradient_checkpointing_enable(self, every_n_layers: int = 1, offload: bool = False, **_: Any) -> None:
        """Recompute every nth block in the backward pass instead of keeping its activations; 0 for none."""
        if offload:
            raise ValueError("offloading activations is not implemented")
        blocks = [module for module in self.modules() if isinstance(module, TransformerBlock)]
        for layer, block in enumerate(blocks):
            block.checkpointing = every_n_layers > 0 and layer % every_n_layers == 0

    activation_checkpointing_enable = gradient_checkpointing_enable  # transformers' Trainer knows both names

    def lm_logits(self, hidden: Tensor) -> Tensor:
        """Scores over the vocabulary for final hidden states, (..., width)."""
        hidden = self._lm_features(hidden)
        if self.output is None:
            return linear(hidden, self.tokens.weight, self.output_bias)
        return self.output(hidden) if self.output_bias is None else self.output(hidden) + self.output_bias

    def lm_loss(self, hidden: Tensor, targets: Tensor, count: Count = None) -> Tensor:
        """The cross-entropy of `lm_logits(hidden)`, without holding them: a mean, or a sum over `count`."""
        hidden, reduction = self._lm_features(hidden), "mean" if count is None else "sum"
        loss = linear_cross_entropy(
            hidden, (self.output or self.tokens).weight, targets, bias=self.output_bias, reduction=reduction
        )
        return loss if count is None else share(loss, count)

    def _lm_features(self, hidden: Tensor) -> Tensor:
        if not self.config.lm_head:
            raise ValueError("this model has no trained language-model head")
        return hidden

    def _embed(self, ids: Tensor, positions: Tensor, first_position: int = 0, check: bool = True) -> Tensor:
        size, limit = self.config.vocab_size, self.config.max_length
        if check:
            ids = within(ids, size, f"a token id lies outside the vocabulary of {size} tokens")
            message = f"the input is longer than the model's limit of {limit} tokens"
            positions = within(positions, limit + first_position, message)
        return self.tokens(move(ids, self.device)) + self.positions(move(positions, self.device))

    def _drop(self, x: Tensor, rate: float | None) -> Tensor:
        rate = self.config.rate(rate)
        return dropout(x, rate) if self.training and rate else x

    def _run_task(
        self,
        hidden: Tensor,
        packing: Packing,
        labels: Tensor | None,
        span: Sequence[Tensor | None],
        count: Count,
    ) -> Output:
        """The task head's results. `hidden` has a row a text for a sequence head, otherwise a row a token."""
        assert self.task_head is not None
        task = self.config.task
        if task in FAMILIES[self.config.family].head_dropout:
            hidden = self._drop(hidden, self.config.head_dropout)
        logits, out = self.task_head(hidden), Output()
        if task == "span":
            ends = packing.unpack(logits).unbind(2)
            if span[0] is not None and span[1] is not None:
                out["loss"] = (
                    span_loss(ends[0], span[0], packing) + span_loss(ends[1], span[1], packing)
                ) / 2
            out["start_logits"], out["end_logits"] = ends
            return out
        if labels is not None and task == "sequence":
            out["loss"] = sequence_loss(logits, labels, self.config.problem_type, count)
        elif labels is not None:
            out["loss"] = class_loss(logits, pack_integers("labels", labels, packing, IGNORED), count)
        out["logits"] = logits if task == "sequence" else packing.unpack(logits)
        return out

    def _check_targets(self, labels: Tensor | None, span: Sequence[Tensor | None]) -> None:
        if (span[0] is None) != (span[1] is None):
            raise ValueError("give both start_positions and end_positions")
        if span[0] is not None and self.config.task != "span":
            raise ValueError("this model has no trained head for answer spans")
        if labels is not None and self.config.task == "span":
            raise ValueError("a span head takes start_positions and end_positions, not labels")

    def _missing_heads(self) -> tuple[str, ...]:
        """The outputs that this model has no head for."""
        task, lm_head = self.config.task, self.config.lm_head
        present = {
            "logits": task != "span" if task else lm_head,
            "next_token_logits": lm_head and not task,
            "next_sentence_logits": getattr(self.config, "next_sentence_head", False),
            "start_logits": task == "span",
            "end_logits": task == "span",
        }
        return tuple(name for name, has_head in present.items() if not has_head)
