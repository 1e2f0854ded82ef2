"""Fused layers for PyTorch, and ELMo, GPT and BERT built from them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastlm import nn as nn
    from fastlm import optim as optim
    from fastlm.gradflow import gradient_flow as gradient_flow
    from fastlm.inference import load as load
    from fastlm.models.bert import BERT as BERT
    from fastlm.models.elmo import ELMo as ELMo
    from fastlm.models.gpt import GPT as GPT
    from fastlm.nn.fuse import fuse as fuse
    from fastlm.ops.attention import attention as attention
    from fastlm.ops.attention import packed_attention as packed_attention
    from fastlm.ops.backends import backend as backend
    from fastlm.ops.clip import clip_grad_norm_ as clip_grad_norm_
    from fastlm.ops.cross_entropy import linear_cross_entropy as linear_cross_entropy

# Names are imported on first use, so that `fastlm --help` does not wait for PyTorch.
_SUBPACKAGES = ("nn", "optim")
_HOMES = {
    "BERT": "models.bert",
    "ELMo": "models.elmo",
    "GPT": "models.gpt",
    "attention": "ops.attention",
    "backend": "ops.backends",
    "clip_grad_norm_": "ops.clip",
    "fuse": "nn.fuse",
    "gradient_flow": "gradflow",
    "linear_cross_entropy": "ops.cross_entropy",
    "load": "inference",
    "packed_attention": "ops.attention",
}

__version__ = "0.1.0"
__all__ = [*_SUBPACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"fastlm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlm' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"fastlm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
