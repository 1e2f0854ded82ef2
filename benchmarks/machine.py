"""The machine under test: its name, its clock, its memory and its matrix rate."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import cpuinfo
import torch
import transformers

import fastlm
from fastlm.native import instruction_set
from fastlm.ops.linear import linear

Run = Callable[[], Any]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VERSIONS = ", ".join(f"{module.__name__} {module.__version__}" for module in (fastlm, torch, transformers))


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    processor = cpuinfo.get_cpu_info().get("brand_raw", "unnamed processor")
    return f"{processor}, {instruction_set()}, {torch.get_num_threads()} threads"


def synchronised(run: Run) -> Run:
    return (lambda: (run(), torch.cuda.synchronize())[0]) if DEVICE.type == "cuda" else run


def clock(run: Run, calls: int = 1) -> float:
    """Seconds a call."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def peak_memory(run: Run) -> tuple[int, Any]:
    """The most bytes that a call's own tensors take at once, and its result. The same on every run."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), run()
        return torch.cuda.max_memory_allocated() - before, result
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)), result


def _best_rate(product: Callable[..., Any], dtype: torch.dtype, largest: int) -> float:
    """Operations a second, on square products that double in size until a call takes long."""
    best, size, seconds = 0.0, min(128, largest), 0.0
    while size <= largest and seconds < 0.05:
        a, b = torch.randn(2, size, size, dtype=dtype, device=DEVICE)
        run = synchronised(functools.partial(product, a, b))
        seconds = min(clock(run), clock(run))
        seconds = min([seconds, *(clock(run) for _ in range(min(100, int(0.2 / seconds))))])
        best, size = max(best, 2 * size**3 / seconds), 2 * size
    return best


@functools.cache
def matrix_rate(dtype: torch.dtype, largest: int) -> float:
    return max(_best_rate(product, dtype, largest) for product in (torch.mm, linear))


@functools.cache
def slowest_torch_rate(dtype: torch.dtype, largest: int) -> float:
    """Training needs three layouts of product, and PyTorch's fallback for bf16 is far slower on some."""
    layouts = (torch.mm, lambda a, b: a @ b.T, lambda a, b: a.T @ b)
    return min(_best_rate(product, dtype, min(largest, 512)) for product in layouts)
