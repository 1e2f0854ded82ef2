"""Running a model over many rows, in batches formed by token count."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlm.inference.rows import Frame, Row, windows
from fastlm.models.base import Transformer
from fastlm.models.gpt import GPT
from fastlm.models.output import Output

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 32768


def batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


def by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices in batches of like length, longest first, each within `budget` tokens. Skips empty rows."""
    order = sorted(filter(lengths.__getitem__, range(len(lengths))), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        count = max(1, budget // lengths[order[start]])
        yield order[start : start + count]
        start += count


def padded(rows: Sequence[list[int]]) -> tuple[Tensor, Tensor | None]:
    """The rows as one tensor on the host, and its mask; None if they are of one length."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    flat = np.fromiter(chain.from_iterable(rows), np.int64)
    longest = lengths.max()
    if len(flat) == longest * len(rows):
        return torch.from_numpy(flat.reshape(len(rows), longest)), None
    mask = np.arange(longest) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = flat
    return torch.from_numpy(ids), torch.from_numpy(mask)


def run(model: Transformer, rows: Sequence[Row], **options: Any) -> Iterator[tuple[list[int], Output]]:
    """Each batch's indices among `rows`, and the model's output for it."""
    typed = getattr(model.config, "segments", 0) > 1
    for indices in by_length([len(row.ids) for row in rows], batch_tokens(model.device)):
        ids, mask = padded([rows[index].ids for index in indices])
        if typed and rows[indices[0]].types:
            types = padded([rows[index].types or [] for index in indices])[0]
            yield indices, model(ids, mask, types, **options)
        else:
            yield indices, model(ids, mask, **options)


def per_token(
    model: Transformer,
    frame: Frame,
    texts: Sequence[list[int]],
    read: Callable[[Output], Tensor],
    width: int,
    **options: Any,
) -> list[Tensor]:
    """(tokens, width) on the host for each text, of any length. `read` gives (batch, length, width)."""
    room, causal = model.config.max_length - frame.specials, isinstance(model, GPT)
    results = [torch.empty(len(ids), width, dtype=torch.float32, device="cpu") for ids in texts]
    parts = [(n, window) for n, ids in enumerate(texts) if ids for window in windows(len(ids), room, causal)]
    for indices, out in run(model, [frame(texts[n][window.tokens]) for n, window in parts], **options):
        for index, values in zip(indices, read(out)[:, frame.slots[0] :].cpu(), strict=True):
            n, window = parts[index]
            results[n][window.tokens][window.kept] = values[window.kept]
    return results
