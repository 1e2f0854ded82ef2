"""BERT's predictions for masked tokens."""

from collections.abc import Iterator, Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor

from fastlm.inference.batches import run
from fastlm.inference.results import Candidate
from fastlm.inference.rows import Row
from fastlm.models.bert import BERT
from fastlm.text.tokenizer_files import special_token


def mask_id(model: BERT, tokenizer: Tokenizer) -> int:
    for token in (special_token(model.companions, "mask"), "[MASK]", "<mask>"):
        if token and (index := tokenizer.token_to_id(token)) is not None:
            return index
    raise ValueError("this model's tokenizer has no mask token")


def log_chances(
    model: BERT, rows: Sequence[Row], columns: Sequence[int]
) -> Iterator[tuple[list[int], Tensor]]:
    """Each batch's indices, and its log-probabilities (batch, vocabulary) at one column a row."""
    for indices, out in run(model, rows):
        hidden = out.last_hidden_state[range(len(indices)), [columns[index] for index in indices]]
        yield indices, model.lm_logits(hidden).float().log_softmax(1)


def fill(model: BERT, tokenizer: Tokenizer, text: str, top_k: int) -> list[list[Candidate]]:
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    mask, limit = mask_id(model, tokenizer), model.config.max_length
    ids = tokenizer.encode(text.replace("[MASK]", str(tokenizer.id_to_token(mask)))).ids
    if not (columns := [column for column, token in enumerate(ids) if token == mask]):
        raise ValueError("the text has no [MASK] to fill")
    if len(ids) > limit:
        raise ValueError(f"the text has {len(ids):,} tokens, past the model's limit of {limit:,}")
    hidden = model(torch.tensor([ids], device="cpu")).last_hidden_state[0, columns]
    scores, tokens = model.lm_logits(hidden).float().softmax(1).topk(min(top_k, model.config.vocab_size))
    return [
        [
            Candidate(tokenizer.decode([token], skip_special_tokens=False).strip(), score)
            for token, score in zip(*ranking, strict=True)
        ]
        for ranking in zip(tokens.tolist(), scores.tolist(), strict=True)
    ]
