"""Continuing prompts with a GPT."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import torch
from tokenizers import Tokenizer, decoders

from fastlm.inference.batches import batch_tokens, by_length
from fastlm.inference.decoders import Decoder
from fastlm.inference.sampling import Sampling
from fastlm.models.gpt import GPT

# A batch's cache holds this many times the tokens of a batch that is only read.
_CACHE_BATCHES = 4
# However short, a row counts as this many tokens, since it also holds a score for each of the vocabulary.
_SHORTEST_ROW = 32
# Steps that run before the host looks at their tokens, which makes it wait for a GPU.
CPU_STEPS_AT_ONCE, GPU_STEPS_AT_ONCE = 1, 16


def prompt_ids(model: GPT, tokenizer: Tokenizer, prompts: Sequence[str], steps: int) -> list[list[int]]:
    """An empty prompt becomes the start-of-text token."""
    config = model.config
    if steps < 0:
        raise ValueError(f"max_new_tokens must be 0 or more, not {steps}")
    start = [] if config.bos_id is None else [config.bos_id]
    rows = [encoding.ids or start for encoding in tokenizer.encode_batch_fast(prompts)]
    for number, ids in enumerate(rows, 1):
        if not ids:
            raise ValueError(f"prompt {number} is empty, and this model has no start-of-text token")
        if len(ids) + steps > config.max_length:
            raise ValueError(
                f"prompt {number} has {len(ids):,} tokens; with {steps:,} new ones that is past the model's "
                f"limit of {config.max_length:,}"
            )
    return rows


@torch.inference_mode()
def new_tokens(
    model: GPT, prompts: Sequence[list[int]], steps: int, sampling: Sampling, decoder: type[Decoder]
) -> Iterator[tuple[int, list[int]]]:
    """A prompt's index and some of its next tokens, as they come. The end-of-text token is left out."""
    draws, budget = sampling.draws(len(prompts), steps), _CACHE_BATCHES * batch_tokens(model.device)
    for indices in by_length(
        [max(len(ids) + steps, _SHORTEST_ROW) if steps else 0 for ids in prompts], budget
    ):
        batch = decoder(model, [prompts[index] for index in indices], draws[indices], sampling)
        yield from _until_ended(batch, indices, steps)


def _until_ended(decoder: Decoder, names: list[int], steps: int) -> Iterator[tuple[int, list[int]]]:
    eos = decoder.model.config.eos_id
    ends = set(eos) if isinstance(eos, list) else {eos}
    at_once = CPU_STEPS_AT_ONCE if decoder.model.device.type == "cpu" else GPU_STEPS_AT_ONCE
    for first in range(0, steps, at_once):
        chosen = [decoder.step(step) for step in range(first, min(first + at_once, steps))]
        going = []
        for row, tokens in enumerate(torch.cat(chosen, 1).tolist()):
            text = list(takewhile(lambda token: token not in ends, tokens))
            yield names[row], text
            if len(text) == len(tokens):
                going.append(row)
        if not going:
            return
        if len(going) < len(names):
            decoder.keep(torch.tensor(going, device=decoder.model.device))
            names = [names[row] for row in going]


def whole_characters(tokenizer: Tokenizer, batches: Iterator[tuple[int, list[int]]]) -> Iterator[str]:
    """One prompt's text as it comes. The bytes of a character that is not yet whole are held back."""
    stream, tokens, given = decoders.DecodeStream(skip_special_tokens=True), [], 0
    for _, new in batches:
        tokens += new
        if piece := "".join(stream.step(tokenizer, token) or "" for token in new):
            given += len(piece)
            yield piece
    if rest := tokenizer.decode(tokens)[given:]:
        yield rest
