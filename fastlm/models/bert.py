"""BERT: a bidirectional encoder that predicts masked tokens and whether one sentence follows another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastlm.models.base import Transformer, embedding
from fastlm.models.config import BERTConfig
from fastlm.models.inputs import IGNORED, fetch, integers, pack_integers, packing_for, within
from fastlm.models.losses import Count, class_loss, side_loss
from fastlm.models.output import Output, defer
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.packing import Packing, move, values_are_hidden
from fastlm.nn.transformer import Stream, TransformerBlock, activate


class BERT(Transformer):
    """Built from a `BERTConfig`, or from its fields as keywords. RoBERTa and DistilBERT are families."""

    config_class = BERTConfig
    config: BERTConfig

    def _build(self) -> None:
        config = self.config
        width, first = config.width, config.first_position
        self.tokens = embedding(config.vocab_size, width, config.pad_id)
        self.positions = embedding(first + config.max_length, width, first - 1 if first else None)
        self.segments = embedding(config.segments, width) if config.segments else None
        self.embedding_norm = LayerNorm(width, config.eps, bias=config.bias)
        super()._build()
        self.pooler = Linear(width, width, config.bias) if config.pooler else None
        self.next_sentence = Linear(width, 2) if config.next_sentence_head else None
        if config.lm_head:
            self.lm_dense = Linear(width, width, config.bias)
            self.lm_norm = LayerNorm(width, config.eps, bias=config.bias)
            self.output_bias = nn.Parameter(torch.empty(config.vocab_size))

    def _block(self, layer: int, **options: Any) -> TransformerBlock:
        block = super()._block(layer)
        if self.config.family == "distilbert":
            block.attention_out_dropout = 0.0
        return block

    def set_task(self, task: str, labels: Sequence[str] = (), problem_type: str | None = None) -> "BERT":
        """Also drops the heads that the task leaves untrained, so that every parameter gets a gradient."""
        pooled = task == "sequence"
        config = replace(
            self.config, task=task, labels=tuple(labels), pooler=pooled, next_sentence_head=False
        )
        if config.lm_head:
            del self.lm_dense, self.lm_norm
        self.config = replace(config, lm_head=False)
        self.output = self.output_bias = self.next_sentence = None
        self.pooler = (
            self.pooler or self._fresh(Linear(config.width, config.width, config.bias)) if pooled else None
        )
        return super().set_task(task, labels, problem_type)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        num_items_in_batch: Count = None,
    ) -> Output:
        """With a task head, `labels` and `logits` are the task's."""
        packing = packing_for(input_ids, attention_mask, self.device)
        labels, is_random, *span = fetch(packing, labels, next_sentence_label, start_positions, end_positions)
        self._check_targets(labels, span)
        if next_sentence_label is not None and (self.next_sentence is None or self.config.task):
            raise ValueError("this model has no trained head for next-sentence prediction")
        task, count = self.config.task, num_items_in_batch
        *body, last = self.blocks
        x, states = self._embed_segments(input_ids, token_type_ids, packing), []
        for block in body:
            if output_hidden_states:
                states.append(x)
            x = block(Stream(x), packing).x
        # Where a head reads few rows, the last block finishes only those, unless the rest are asked for.
        few_rows = task == "sequence" or (not task and self.training and labels is not None)
        sparing = few_rows and not (output_hidden_states or values_are_hidden(x))
        whole = None if sparing else last(Stream(x), packing).x

        def hidden(rows: Tensor | None = None) -> Tensor:
            if whole is None:
                return last(Stream(x), packing, None, rows).x
            return whole if rows is None else whole.index_select(0, rows)

        if task:
            features = self._pool(hidden(packing.ends()[0])) if task == "sequence" else hidden()
            out = self._run_task(features, packing, labels, span, count)
        else:
            out = self._run_pretraining(hidden, packing, labels, is_random, count)
        if sparing:
            finish = _in_present_mode(last, lambda: packing.unpack(hidden()))
            out["last_hidden_state"] = defer(finish, *last.parameters())
        else:
            out["last_hidden_state"] = packing.unpack(hidden())
        if output_hidden_states:
            out["hidden_states"] = tuple(packing.unpack(state) for state in [*states, x, hidden()])
        out.missing_heads = self._missing_heads()
        return out

    def _embed_segments(self, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing) -> Tensor:
        config = self.config
        ids, positions = pack_integers("input_ids", input_ids, packing), packing.positions()
        if first := config.first_position:  # RoBERTa gives the padding id no position, masked or not
            counted = move(input_ids, packing.home) != first - 1
            counted = counted if packing.mask is None else counted & packing.mask
            positions = counted.cumsum(1) * counted + first - 1
        x = self._embed(ids, packing.pack(positions), first)
        if self.segments is not None and token_type_ids is None:
            x = x + self.segments.weight[0]
        elif self.segments is not None and token_type_ids is not None:
            message = f"a token type lies outside the model's {config.segments} segments"
            types = within(pack_integers("token_type_ids", token_type_ids, packing), config.segments, message)
            x = x + self.segments(move(types, self.device))
        return self._drop(self.embedding_norm(x), config.embedding_dropout)

    def _pool(self, first: Tensor) -> Tensor:
        assert self.pooler is not None
        if self.config.first_position and self.config.task == "sequence":
            first = self._drop(first, self.config.head_dropout)
        return self.pooler(first).relu() if self.config.family == "distilbert" else self.pooler(first).tanh()

    def _lm_features(self, hidden: Tensor) -> Tensor:
        hidden = super()._lm_features(hidden)
        activation = "gelu" if self.config.first_position else self.config.activation
        return self.lm_norm(activate(self.lm_dense, hidden, activation))

    def _late_weights(self) -> list[Tensor]:
        """Those that a deferred output may read: all but the earlier blocks'."""
        modules = [self.blocks[-1], *(module for module in self.children() if module is not self.blocks)]
        return [*self.parameters(recurse=False), *(p for module in modules for p in module.parameters())]

    def _run_pretraining(
        self,
        hidden: Callable[..., Tensor],
        packing: Packing,
        labels: Tensor | None,
        is_random: Tensor | None,
        count: Count,
    ) -> Output:
        """`hidden(rows)` gives the final states of those packed rows, and `hidden()` of all."""
        out, weights, first = Output(), self._late_weights(), None
        if labels is not None:
            targets = pack_integers("labels", labels, packing, IGNORED)
            rows = _labelled(targets)
            targets, rows = targets[rows], move(rows, self.device)
            if is_random is None:
                chosen = hidden(rows)
            else:
                chosen, first = hidden(torch.cat([rows, packing.ends()[0]])).split([len(rows), packing.batch])
            out["loss"] = self.lm_loss(chosen, targets, count)
        if self.config.lm_head and not (self.training and labels is not None):
            out["logits"] = defer(lambda: packing.unpack(self.lm_logits(hidden())), *weights)

        pooled = _in_present_mode(
            self.blocks[-1], lambda: self._pool(hidden(packing.ends()[0]) if first is None else first)
        )
        if (head := self.next_sentence) is not None:
            out["next_sentence_logits"] = defer(lambda: head(pooled()), *weights)
        if self.pooler is not None:
            out["pooler_output"] = defer(pooled, *weights)
        if is_random is not None:
            is_random = integers("next_sentence_label", is_random.flatten(), (packing.batch,))
            loss = side_loss(class_loss(out["next_sentence_logits"], is_random), labels, count)
            out["loss"] = loss if labels is None else out["loss"] + loss
        return out


def _labelled(targets: Tensor) -> Tensor:
    if values_are_hidden(targets):
        return torch.arange(len(targets), device=targets.device)
    return (targets != IGNORED).nonzero().squeeze(1)


def _in_present_mode(block: nn.Module, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`compute`, with the block's dropout on or off as it is now, whenever it comes to run."""
    training = block.training

    def run() -> Tensor:
        if block.training == training:
            return compute()
        block.train(training)
        try:
            return compute()
        finally:
            block.train(not training)

    return run
