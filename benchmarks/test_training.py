"""Whole training steps: forward, backward, clipping and AdamW, on models with random weights."""

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers
from torch import Tensor, nn

import fastlm
from benchmarks import eager, text
from benchmarks.harness import OURS, Bench, Targets, shapes
from benchmarks.machine import DEVICE, Run
from fastlm.models.elmo_config import ELMoConfig

EAGER, COMPILED = "transformers", "transformers, compiled"
Loss = Callable[[Any], Tensor]
_LONGEST_CALL = 120  # seconds
# The norm that PyTorch clips by is off by about 0.3% on a large embedding table.
_TOLERANCE = 5e-3


class Shape(NamedTuple):
    batch: int
    length: int
    layers: int
    width: int
    vocabulary: int

    def options(self) -> dict[str, int]:
        heads = max(4, self.width // 64)
        return {"layers": self.layers, "width": self.width, "heads": heads, "vocab_size": self.vocabulary}


class Words(NamedTuple):
    batch: int
    steps: int
    hidden: int
    projection: int
    vocabulary: int


TINY, GPT2, BERT = Shape(2, 16, 1, 16, 400), Shape(2, 512, 12, 768, 50257), Shape(16, 128, 12, 768, 30522)


class Trainer:
    """One contender. The peers clip with PyTorch and use its fused AdamW."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, dtype: torch.dtype) -> None:
        self.model, self.loss, self.dtype = model.to(DEVICE).train(), loss, dtype
        self.forward: Any = model
        if name == OURS:
            self.optimizer = fastlm.optim.AdamW(model.parameters(), 1e-5, max_grad_norm=1.0)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        if name == COMPILED:
            torch.compiler.reset()
            self.forward = torch.compile(model)
            self.backward(self.forward)
            self.optimizer.zero_grad()

    def backward(self, forward: Any) -> Tensor:
        with torch.autocast(DEVICE.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.loss(forward)
        loss.backward()
        return loss.detach()

    def step(self, forward: Any = None) -> tuple[Tensor, Tensor]:
        """Returns the loss and the gradients' norm."""
        loss, ours = self.backward(forward or self.forward), isinstance(self.optimizer, fastlm.optim.AdamW)
        norm = None if ours else nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss, self.optimizer.grad_norm if ours else norm

    def step_without_dropout(self) -> tuple[Tensor, Tensor]:
        results = self.step(self.model.eval())
        self.model.train()
        return results


def _time_steps(
    bench: Bench,
    work: str,
    models: Mapping[str, tuple[nn.Module, Loss]],
    targets: Targets,
    dropout: float,
    flops: float | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    trainers = {name: Trainer(name, model, loss, dtype) for name, (model, loss) in models.items()}
    bench.time(
        f"{work}, dropout {dropout:g}",
        {name: trainer.step for name, trainer in trainers.items()},
        targets,
        flops=flops,
        dtype=dtype,
        tolerance=_TOLERANCE if dtype == torch.float32 else None,
        checked={name: trainer.step_without_dropout for name, trainer in trainers.items()}
        if dropout
        else None,
    )


def _with_peers(
    ours: Any, batch: dict[str, Tensor], folder: Path, compiled: bool
) -> dict[str, tuple[nn.Module, Loss]]:
    """Our model and transformers' copy of it, each with its loss on the batch."""
    ours.save_pretrained(folder)
    theirs = transformers.AutoModelForPreTraining.from_pretrained(
        folder, attn_implementation="sdpa", use_cache=False
    )
    (folder / "model.safetensors").unlink()
    for name, parameter in theirs.named_parameters():
        parameter.requires_grad_(ours.config.bias or not name.endswith("bias"))
    on_device = {name: x.to(DEVICE) for name, x in batch.items()}
    # Copies, because the loaded weights may be mapped from the file.
    peers = {name: copy.deepcopy(theirs) for name in [EAGER, COMPILED][: 1 + compiled]}
    return {OURS: (ours, lambda model: model(**batch).loss)} | {
        name: (peer, lambda model: model(**on_device).loss) for name, peer in peers.items()
    }


def _gpt(shape: Shape, folder: Path, compiled: bool, **options: Any) -> dict[str, tuple[nn.Module, Loss]]:
    ids = torch.randint(shape.vocabulary, (shape.batch, shape.length))
    model = fastlm.GPT(**shape.options(), **options)
    return _with_peers(model, {"input_ids": ids, "labels": ids}, folder, compiled)


def _flops(shape: Shape, lengths: Tensor, predictions: int, causal: bool) -> float:
    """Products on real tokens only: the blocks' matrices, attention, and the labelled positions' logits."""
    scores = float(lengths.square().sum()) / (2 if causal else 1)
    block = 12 * shape.width**2 * float(lengths.sum()) + 2 * shape.width * scores
    return 6 * (shape.layers * block + predictions * shape.width * shape.vocabulary)


def _gpt_flops(shape: Shape) -> float:
    return _flops(shape, torch.full((shape.batch,), shape.length), shape.batch * (shape.length - 1), True)


def _gpt2_step(bench: Bench, shape: Shape, folder: Path, dropout: float, dtype: torch.dtype) -> None:
    bench.skip_if_slower_than(_LONGEST_CALL, _gpt_flops(shape), dtype)
    models = _gpt(shape, folder, bench.compiles, dropout=dropout)
    work = f"GPT-2 step, {'float32' if dtype == torch.float32 else 'bf16'}"
    targets = {EAGER: 1.7, COMPILED: 1.25} if dropout else {}
    _time_steps(bench, work, models, targets, dropout, _gpt_flops(shape), dtype)


def _bert_step(bench: Bench, shape: Shape, folder: Path, dropout: float) -> None:
    batch = text.sentence_pairs(shape.batch, shape.length, shape.vocabulary)
    models = _with_peers(fastlm.BERT(**shape.options(), dropout=dropout), batch, folder, bench.compiles)
    flops = _flops(shape, batch["attention_mask"].sum(1), int((batch["labels"] >= 0).sum()), False)
    _time_steps(bench, "BERT-base step", models, {EAGER: 2, COMPILED: 1.5} if dropout else {}, dropout, flops)


@shapes(tiny=[TINY], quick=[GPT2])
def test_gpt2_float32(bench: Bench, shape: Shape, tmp_path: Path) -> None:
    _gpt2_step(bench, shape, tmp_path, 0.1, torch.float32)


@shapes(tiny=[TINY], full=[GPT2])
@pytest.mark.parametrize(
    ("dtype", "dropout"),
    [(torch.float32, 0.0), (torch.bfloat16, 0.1), (torch.bfloat16, 0.0)],
    ids=["float32-no_dropout", "bf16-dropout", "bf16-no_dropout"],
)
def test_gpt2(bench: Bench, shape: Shape, tmp_path: Path, dtype: torch.dtype, dropout: float) -> None:
    _gpt2_step(bench, shape, tmp_path, dropout, dtype)


@shapes(tiny=[TINY], quick=[GPT2])
def test_gpt2_memory(bench: Bench, shape: Shape, tmp_path: Path) -> None:
    """Weights and gradients exist beforehand, so the peak is that of activations and temporaries."""
    contenders: dict[str, Run] = {}
    checked: dict[str, Run] = {}
    for name, (model, loss) in _gpt(shape, tmp_path, compiled=False).items():
        for parameter in model.to(DEVICE).parameters():
            parameter.grad = torch.zeros_like(parameter)
        contenders[name] = functools.partial(lambda model, loss: loss(model.train()).backward(), model, loss)
        checked[name] = functools.partial(_first_logits, model)
    bench.memory("GPT-2 step, activation memory", contenders, {EAGER: 2}, checked)


@torch.no_grad()
def _first_logits(model: nn.Module) -> Tensor:
    return model.eval()(torch.arange(16, device=DEVICE)[None]).logits


@shapes(tiny=[TINY], quick=[BERT])
def test_bert(bench: Bench, shape: Shape, tmp_path: Path) -> None:
    _bert_step(bench, shape, tmp_path, 0.1)


@shapes(tiny=[TINY], full=[BERT])
def test_bert_no_dropout(bench: Bench, shape: Shape, tmp_path: Path) -> None:
    _bert_step(bench, shape, tmp_path, 0.0)


@shapes(tiny=[TINY], quick=[Shape(12, 64, 4, 128, 65)])
def test_character_gpt(bench: Bench, shape: Shape, tmp_path: Path) -> None:
    """nanoGPT's small recipe, which has neither dropout nor biases."""
    options = {"max_length": shape.length, "dropout": 0.0, "bias": False, "activation": "gelu"}
    models = _gpt(shape, tmp_path, compiled=False, **options)
    _time_steps(bench, "Character GPT step", models, {EAGER: 2}, 0.0, _gpt_flops(shape))


@shapes(tiny=[Words(2, 3, 8, 4, 50)], quick=[Words(32, 20, 1024, 128, 10000)])
@pytest.mark.parametrize("dropout", [0.1, 0.0], ids=["dropout", "no_dropout"])
def test_elmo(bench: Bench, shape: Words, dropout: float) -> None:
    config = ELMoConfig(shape.hidden, shape.projection, dropout=dropout, vocab_size=shape.vocabulary)
    model = fastlm.ELMo(config)
    words, labels = text.word_windows(shape.batch, shape.steps, shape.vocabulary)
    batch = [x.unflatten(0, (2, -1)) for x in (model.encode(words), labels)]
    on_device = [x.to(DEVICE) for x in batch]
    models: dict[str, tuple[nn.Module, Loss]] = {
        OURS: (model, lambda model: model.language_model_loss(*batch)[0]),
        "eager": (copy.deepcopy(model), lambda weights: eager.elmo_loss(weights, *on_device)),
    }
    _time_steps(bench, "ELMo Small step", models, {"eager": 2.5} if dropout else {}, dropout)
