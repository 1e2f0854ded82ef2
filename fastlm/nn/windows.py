"""Long sequences, a window of steps at a time: with the gradient cut between windows, or recomputed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from fastlm.ops.recurrent import State
from fastlm.ops.schedule import Schedule

_Window = TypeVar("_Window")
_Output = TypeVar("_Output")

# Backward holds one window's activations and their gradients: about a sixteenth of what it otherwise saves.
_RECOMPUTED_WINDOWS = 32


def truncated_bptt(
    run: Callable[[_Window, Any], tuple[_Output, Any]], windows: Iterable[_Window], state: Any = None
) -> Iterator[tuple[_Output, Any]]:
    """Yields `run(window, state)` for each window, carrying the state on but never its gradient.

    `run` is a recurrent layer or anything else that returns (output, state), where the state is a tensor or
    nested tuples, lists or dicts of them. Each window runs only when asked for, so it sees weights that the
    loop's body has updated.
    """
    for window in windows:
        output, state = run(window, state)
        state = tree_map_only(Tensor, Tensor.detach, state)
        yield output, state


def _split(schedule: Schedule, rows: int) -> tuple[list[Schedule], list[int]]:
    """The windows' schedules and their numbers of tokens."""
    steps, batch, sizes = schedule.steps, schedule.batch, schedule.batch_sizes
    if steps == 0 or (sizes is not None and torch.compiler.is_compiling()):
        return [schedule], [rows]
    length = -(-steps // _RECOMPUTED_WINDOWS)
    if sizes is not None:
        parts = sizes.split(length)
        return [Schedule(len(part), batch, batch_sizes=part) for part in parts], [
            int(part.sum()) for part in parts
        ]
    lengths = [min(length, steps - start) for start in range(0, steps, length)]
    return [Schedule(count, batch) for count in lengths], [count * batch for count in lengths]


def _restart_rows(state: State, reset: Tensor, window: Schedule) -> State:
    """Zeroes the rows whose first token in `window` is a reset: a reverse pass crosses that boundary last."""
    rows = window.batch if window.batch_sizes is None else int(window.batch_sizes[0])
    crossed = torch.nn.functional.pad(reset[:rows], (0, window.batch - rows))[:, None]
    return tuple(part.masked_fill(crossed, 0) for part in state)


def run_recomputed(
    run: Callable[..., tuple[Tensor, State]],
    inputs: Tensor,
    state: State | None,
    schedule: Schedule,
    reverse: list[bool],
    reset: Tensor | None,
) -> tuple[Tensor, State]:
    """`run(directions, inputs, state, schedule, reverse, reset)`, keeping only the states between windows."""
    windows, tokens = _split(schedule, inputs.shape[0])
    resets: Any = [None] * len(windows) if reset is None else reset.split(tokens)
    outputs, finals = [], []
    for d, backwards in enumerate(reverse):
        direction = slice(d, d + 1)
        carried: Any = None if state is None else tuple(part[direction] for part in state)
        pieces = list((inputs if len(reverse) == 1 else inputs[:, direction]).split(tokens))
        for i in reversed(range(len(windows))) if backwards else range(len(windows)):
            pieces[i], carried = checkpoint(
                run, direction, pieces[i], carried, windows[i], [backwards], resets[i], use_reentrant=False
            )
            if backwards and reset is not None and i > 0:
                carried = _restart_rows(carried, resets[i], windows[i])
        outputs.append(torch.cat(pieces))
        finals.append(carried)
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    return output, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
