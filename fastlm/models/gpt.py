"""GPT: a causal decoder that predicts the next token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm.models.base import Transformer, embedding
from fastlm.models.config import GPTConfig
from fastlm.models.inputs import IGNORED, fetch, integers, pack_integers, packing_for
from fastlm.models.losses import Count, side_loss
from fastlm.models.output import Output, defer
from fastlm.nn.cache import KVCache
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.packing import Packing, move
from fastlm.nn.transformer import Stream, TransformerBlock


class GPT(Transformer):
    """Built from a `GPTConfig`, or from its fields as keywords."""

    config_class = GPTConfig
    config: GPTConfig

    def _build(self) -> None:
        config = self.config
        self.tokens = embedding(config.vocab_size, config.width)
        self.positions = embedding(config.max_length, config.width)
        super()._build()
        pre_norm = config.family == "gpt2"
        self.final_norm = LayerNorm(config.width, config.eps, bias=config.bias) if pre_norm else None

    def _block(self, layer: int, **options: Any) -> TransformerBlock:
        config = self.config
        scale = (config.width / config.heads) ** -0.5 if config.scale_by_width else 1.0
        scale /= layer + 1 if config.scale_by_depth else 1
        return super()._block(layer, causal=True, norm_first=config.family == "gpt2", scale=scale)

    def _task_head(self, bias: bool = True) -> Linear | None:
        return super()._task_head(bias=self.config.task != "sequence")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for block in self.modules():
            if isinstance(block, TransformerBlock) and block.norm_first:
                # As in GPT-2's paper: the residual stream starts with the same variance at any depth.
                for layer in (block.attention_out, block.down):
                    layer.weight /= (2 * self.config.layers) ** 0.5

    @property
    def loss_type(self) -> str | None:
        """Tells transformers' Trainer not to count each row's first label, which nothing predicts."""
        return None if self.config.task else "ForCausalLM"

    def new_cache(self, capacity: int) -> list[KVCache]:
        """An empty key-value cache for `capacity` columns: the padded prompts and all that follows them."""
        return [KVCache(capacity) for _ in self.blocks]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        cache: Sequence[KVCache] | None = None,
        output_hidden_states: bool = False,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        lm_weight: float = 0.0,
        num_items_in_batch: Count = None,
    ) -> Output:
        """With a `cache`, the ids and mask are the new columns alone.

        With a task head, `labels` and `logits` are the task's, and `lm_weight` adds that much of the
        input's own next-token loss.
        """
        packing = packing_for(input_ids, attention_mask, self.device)
        labels, own_labels, *span = fetch(
            packing, labels, input_ids if lm_weight else None, start_positions, end_positions
        )
        self._check_targets(labels, span)
        x = self._embed_after(input_ids, packing, cache[0] if cache else None)
        hidden, states = self._decode(x, packing, cache, output_hidden_states)
        if self.config.task:
            features = hidden[packing.ends()[1]] if self.config.task == "sequence" else hidden
            out = self._run_task(features, packing, labels, span, num_items_in_batch)
            if lm_weight and "loss" in out:
                lm_loss = self.lm_loss(hidden, _next_tokens(own_labels, packing))
                out["loss"] = out["loss"] + lm_weight * side_loss(lm_loss, labels, num_items_in_batch)
        else:
            out = Output()
            if labels is not None:
                out["loss"] = self.lm_loss(hidden, _next_tokens(labels, packing), num_items_in_batch)
            if self.config.lm_head and not (self.training and labels is not None):
                weights = [self.tokens.weight, *(self.output.parameters() if self.output else ())]
                out["logits"] = defer(lambda: packing.unpack(self.lm_logits(hidden)), *weights)
                out["next_token_logits"] = defer(lambda: self.lm_logits(hidden[packing.ends()[1]]), *weights)
        out["last_hidden_state"] = packing.unpack(hidden)
        if output_hidden_states:
            out["hidden_states"] = tuple(packing.unpack(state) for state in [*states, hidden])
        out.missing_heads = self._missing_heads()
        return out

    def _embed_after(self, input_ids: Tensor, packing: Packing, past: KVCache | None) -> Tensor:
        if past is None or past.length == 0:
            return self._embed(
                pack_integers("input_ids", input_ids, packing), packing.pack(packing.positions())
            )
        past.check_room(packing)
        ids = packing.pack(integers("input_ids", input_ids, (packing.batch, packing.length)))
        positions = packing.pack(move(packing.positions(), self.device) + past.seen())
        # Ids that a decoding loop chose on the device are not fetched back just to be checked.
        return self._embed(
            ids, positions, check=ids.is_cpu or past.length + packing.length > self.config.max_length
        )

    def _decode(
        self, x: Tensor, packing: Packing, cache: Sequence[KVCache] | None, keep_states: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states, and each block's input if asked."""
        stream, states = Stream(self._drop(x, self.config.embedding_dropout)), []
        for layer, block in enumerate(self.blocks):
            if keep_states:
                stream = Stream(stream.sum())
                states.append(stream.x)
            stream = block(stream, packing, cache[layer] if cache else None)
        return stream.x if self.final_norm is None else self.final_norm.add(*stream)[0], states


def _next_tokens(labels: Tensor, packing: Packing) -> Tensor:
    """For each packed token, the label of the next one in its row."""
    first = packing.pack(packing.positions()) == 0
    return pack_integers("labels", labels, packing, IGNORED).masked_fill(first, IGNORED).roll(-1)
