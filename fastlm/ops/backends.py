"""Which backend runs an op: "cpu" (C++), "triton" or "reference"."""

import contextlib
import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

# Each fused backend has one module of launchers for each op.
OPS = ("recurrent", "attention", "layer_norm", "gelu", "dropout", "cross_entropy", "clip", "adamw")
_PACKAGES = {"cpu": "fastlm.native", "triton": "fastlm.kernels"}
# Stands in for a backend while torch.compile asks an op for the shapes of its results.
SHAPES_ONLY = "shapes only"
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# In elements, or for a product in multiplications.
LITTLE_WORK = {"dropout": 1 << 12, "layer_norm": 1 << 18, "linear": 1 << 21}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _known(name: str) -> str:
    if name != "reference" and name not in _PACKAGES:
        raise ValueError(f"unknown backend {name!r}; choose 'cpu', 'triton' or 'reference'")
    return name


_forced = os.environ.get("FASTLM_BACKEND") or None
_warned: set[str] = set()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs every op on one backend. Like PyTorch's own backend switches, it holds for the whole process."""
    global _forced
    outer, _forced = _forced, _known(name)
    try:
        yield
    finally:
        _forced = outer


def _run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_while_tracing
def fall_back(reason: str) -> str:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"fastlm is using its slow reference implementation: {reason}", stacklevel=3)
    return "reference"


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _obstacle(name: str, device: str, dtype: torch.dtype) -> str | None:
    if name == "cpu":
        if device != "cpu":
            return f"there are no {name} kernels for tensors on {device}"
        return None if _installed("fastlm._C") else "the C++ extension is not built"
    if not _installed("triton"):
        return "Triton is not installed"
    if device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"Triton kernels take tensors on {device} only with TRITON_INTERPRET=1"
    return "the Triton kernels do not take float64" if dtype == torch.float64 else None


@_run_while_tracing
def _for_device(forced: str | None, device: str, dtype: torch.dtype) -> str:
    name = _known(forced) if forced else "triton" if device == "cuda" else "cpu"
    if name == "reference" or device == "meta":
        return "reference"
    obstacle = _obstacle(name, device, dtype)
    if obstacle and forced:
        raise RuntimeError(f"the {name} backend was asked for, but {obstacle}")
    return fall_back(obstacle) if obstacle else name


def is_lazy(x: Tensor) -> bool:
    """Whether its memory is not its values: autograd's zeros have none, and a negation may be pending."""
    return x._is_zerotensor() or x.is_neg()


def choose(x: Tensor, *others: Tensor | None) -> str:
    """The backend for an op whose main input is `x`."""
    if not torch.compiler.is_compiling() and _forced != "reference":
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return fall_back("torch.func and forward-mode differentiation cannot see into fused kernels")
        if torch._C._get_tracing_state():
            return fall_back("torch.jit.trace cannot see into fused kernels")
        for tensor in (x, *others):
            if tensor is not None and type(tensor) not in PLAIN_TENSORS:
                return fall_back(f"fused kernels cannot read a {type(tensor).__name__}")
            if tensor is not None and is_lazy(tensor):
                return fall_back("fused kernels cannot read a lazily zero or negated tensor")
    return _for_device(_forced, "cpu" if x.is_cpu else x.device.type, x.dtype)


def is_little_work(op: str, x: Tensor, work: int) -> bool:
    """Whether to call PyTorch's own CPU op, which would be done before ours had got through Python."""
    if _forced or not x.is_cpu or torch.compiler.is_compiling():
        return False
    # PyTorch's 16-bit arithmetic is many times slower on most processors.
    return work * (1 if x.dtype.itemsize > 2 else 16) < LITTLE_WORK[op]


def describe(device: torch.device | str) -> dict[str, str]:
    """The backend that each op would use for float32 tensors on `device`."""
    return dict.fromkeys(OPS, _for_device(_forced, torch.device(device).type, torch.float32))


class _NoLaunchers:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


@functools.cache
def launchers(name: str, op: str) -> Any:
    """A backend's module for one op. Its functions fill buffers that the op has allocated."""
    return _NoLaunchers() if name == SHAPES_ONLY else importlib.import_module(f"{_PACKAGES[name]}.{op}")
