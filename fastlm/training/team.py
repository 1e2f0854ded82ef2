"""The processes that share a run under torchrun. A lone process is a team of one."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")
_PATIENCE = timedelta(hours=12)  # the others wait while the first process tokenises the corpus


class Team:
    """Its members talk through host memory, so agreeing on something never waits for a GPU."""

    def __init__(self, device: str | None) -> None:
        self.device = _usable(device)
        self._joined = dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._joined:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.launched = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.launched else (0, 1)
        self._hosts: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.launched else None

    def leave(self) -> None:
        if self.launched:
            dist.destroy_process_group(None if self._joined else self._hosts)

    def sum(self, *numbers: int) -> list[int]:
        if not self.launched:
            return list(numbers)
        totals = torch.tensor(numbers)
        dist.all_reduce(totals, group=self._hosts)
        return totals.tolist()

    def gather(self, value: _Value) -> list[_Value]:
        """Every member's value, by rank."""
        values = [value] * self.size
        if self.launched:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def once(self, work: Callable[[], _Value]) -> _Value:
        """Runs `work` in the first process. All return its result, or raise its ValueError or OSError."""
        outcome: Any = None
        try:
            outcome = work() if self.rank == 0 else None
        except (ValueError, OSError) as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _usable(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"training runs on cpu or cuda, not {device}")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)
