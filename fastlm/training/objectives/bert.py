"""BERT predicts masked tokens, and whether one passage follows another."""

from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fastlm.models.bert import BERT
from fastlm.models.inputs import IGNORED
from fastlm.models.losses import class_loss
from fastlm.models.output import Output
from fastlm.text import vocabulary
from fastlm.training.batches import BertIds, Ids, MaskedWindows, SentencePairs
from fastlm.training.job import MicroBatch
from fastlm.training.objectives.base import Objective, Tokenizers, sample
from fastlm.training.objectives.neighbours import attend_to_neighbours

_FEWEST_HELD_OUT_ROWS, _MOST_HELD_OUT_ROWS = 64, 1024


class MaskedPairs(Objective):
    """A model without a next-sentence head, such as RoBERTa, reads single passages."""

    model: BERT
    model_class = BERT
    tokenizers: ClassVar[Tokenizers] = {
        "wordpiece": lambda source, size: vocabulary.train_word_pieces(
            [*sample(source, size), " ".join(source.alphabet())], size
        ),
        "characters": lambda source, _: vocabulary.characters(source.alphabet(), for_bert=True),
    }

    def batch(self, step: int, part: int, parts: int) -> MicroBatch:
        whole = self._whole_batch(step)
        rows = _rows(whole, slice(part, None, parts))
        labels, all_labels = (int((x["labels"] != IGNORED).sum()) for x in (rows, whole))

        def loss() -> Tensor:
            out = self._run(rows)
            if parts == 1 or "next_sentence_label" not in rows:
                return out.loss
            # The loop weighs all of this loss by masked tokens, but its next-sentence term goes by pairs.
            weight = len(rows["labels"]) / len(whole["labels"]) * all_labels / max(labels, 1)
            return out.loss + (weight - 1) * _next_sentence_loss(out, rows)

        return MicroBatch(loss, labels, int(rows["attention_mask"].sum()))

    def evaluate(self) -> dict[str, float]:
        """The loss is that of hidden tokens alone: those left as they were could simply be copied."""
        whole, size = self._held_out_batch, self._evaluation_rows()
        losses, scores = [], []
        for start in range(0, len(whole["labels"]), size):
            rows = _rows(whole, slice(start, start + size))
            out = self._run({name: x for name, x in rows.items() if name != "next_sentence_label"})
            losses.append(out.loss * int((rows["labels"] != IGNORED).sum()))
            scores += [out.next_sentence_logits] if "next_sentence_label" in rows else []
        targets = whole["labels"][whole["labels"] != IGNORED]
        metrics = {"loss": float(sum(losses)) / len(targets), "unigram_loss": self._unigram_loss(targets)}
        if scores:
            guesses = torch.cat(scores).argmax(1).cpu().numpy()
            metrics["next_sentence_accuracy"] = (guesses == whole["next_sentence_label"]).mean()
        return metrics

    def _run(self, rows: dict[str, Ids]) -> Output:
        return self.model(**{name: torch.from_numpy(ids) for name, ids in rows.items()})

    def _new_model(self) -> BERT:
        shape = {"max_length": self.recipe.length, **self.recipe.model}
        model = BERT(vocab_size=self.vocab_size, pad_id=self._special(vocabulary.PAD, "<pad>"), **shape)
        if self.recipe.neighbours:
            attend_to_neighbours(model)
        return model

    def _prepare(self) -> None:
        super()._prepare()
        spellings = (("[PAD]", "<pad>"), ("[CLS]", "<s>"), ("[SEP]", "</s>"), ("[MASK]", "<mask>"))
        pad, cls, sep, mask = (self._special(*names) for names in spellings)
        added = [
            number for number, token in self.tokenizer.get_added_tokens_decoder().items() if token.special
        ]
        ids = BertIds(
            pad, cls, sep, mask, np.setdiff1d(np.arange(self.vocab_size), [pad, cls, sep, mask, *added])
        )
        paired = self.model.config.next_sentence_head
        if not paired and self.model.pooler is not None:
            self.model.pooler.requires_grad_(False)
        kind = SentencePairs if paired else MaskedWindows
        training, held_out = (kind(corpus, ids, self.length) for corpus in (self.corpus, self.held_out))
        self._whole_batch = lru_cache(1)(
            lambda step: training.batch(self.recipe.batch_size, self._random(step))
        )
        rows = min(max(_FEWEST_HELD_OUT_ROWS, len(self.held_out.boundaries)), _MOST_HELD_OUT_ROWS)
        self._held_out_batch = batch = held_out.batch(rows - rows % 2, np.random.default_rng(0))
        batch["labels"][batch["input_ids"] != mask] = IGNORED
        if (batch["labels"] == IGNORED).all():
            raise ValueError("the tokenizer knows no word of the held-out text")


def _rows(batch: dict[str, Ids], chosen: slice) -> dict[str, Ids]:
    return {name: np.ascontiguousarray(ids[chosen]) for name, ids in batch.items()}


def _next_sentence_loss(out: Output, rows: dict[str, Ids]) -> Tensor:
    return class_loss(out.next_sentence_logits, torch.from_numpy(rows["next_sentence_label"]))
