"""`fastlm.load`."""

import os
from pathlib import Path

import torch

from fastlm.inference.finetuned import with_task
from fastlm.inference.language_model import LanguageModel
from fastlm.inference.quantising import quantise
from fastlm.models import checkpoint
from fastlm.models.base import Transformer
from fastlm.models.bert import BERT
from fastlm.models.config import GPTConfig
from fastlm.models.elmo import ELMo
from fastlm.models.gpt import GPT
from fastlm.text.tokenizer_files import read_tokenizer

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.float32,
}


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> LanguageModel:
    """Loads a Hub model or a folder, ready to take text.

    `device` defaults to the GPU where there is one; `dtype` is "float32" (the default), "bfloat16",
    "float16" or "int8".
    """
    precision = str(dtype or "float32").removeprefix("torch.")
    if precision not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {precision!r}")
    device, folder = _device(device), checkpoint.resolve(name)
    kind = _model_class(folder)
    if precision == "int8" and (kind is ELMo or device.type != "cpu"):
        raise ValueError("int8 is for GPT and BERT on the CPU; use bfloat16 here")
    model = kind.from_pretrained(folder, device=device, dtype=DTYPES[precision])
    tokenizer = read_tokenizer(model.companions, getattr(model.config, "family", "elmo"))
    if isinstance(model, Transformer):
        if tokenizer is None:
            raise FileNotFoundError(f"{name} has no tokenizer that fastlm reads, such as tokenizer.json")
        if precision == "int8":
            quantise(model, tokenizer)
    return with_task(LanguageModel(model, tokenizer))


def _model_class(folder: Path) -> type[ELMo] | type[GPT] | type[BERT]:
    if not (folder / checkpoint.CONFIG).exists():
        return ELMo  # its published format has no config.json
    kind = checkpoint.read_config(folder).get("model_type")
    if kind not in checkpoint.MODEL_TYPES:
        raise ValueError(
            f"{folder} has model_type {kind!r}; fastlm loads {', '.join(checkpoint.MODEL_TYPES)}"
        )
    return ELMo if kind == "elmo" else GPT if kind in GPTConfig.families else BERT


def _device(name: torch.device | str | None) -> torch.device:
    try:
        device = torch.device(name if name is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type != "cpu":
        found = torch.accelerator.current_accelerator(check_available=True)
        if (
            found is None
            or found.type != device.type
            or (device.index or 0) >= torch.accelerator.device_count()
        ):
            raise ValueError(f"PyTorch finds no device {device} on this machine")
    return device
