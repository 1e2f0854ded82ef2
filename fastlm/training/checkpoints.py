"""Checkpoints: a folder a step, which takes its name only when it is whole. Nothing in one is pickled."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastlm.models.checkpoint import read_json
from fastlm.training.learner import Learner
from fastlm.training.workspace import begin, commit

_TENSORS, _CARRIED, _PROGRESS = "tensors.safetensors", "carried.safetensors", "progress.json"


def latest(home: Path) -> Path | None:
    return max((path for path in home.glob("step-*") if not path.suffix), default=None)


def save(home: Path, step: int, learner: Learner, progress: dict[str, Any]) -> None:
    """Every process calls this. The previous checkpoint stays until the new one is on the disk."""
    team, folder, tensors = learner.team, home / f"step-{step:012}", learner.tensors()
    carried = team.gather({name: x.cpu() for name, x in learner.job.carried.items()})

    def finish() -> None:
        if not learner.settings.fsdp:
            _write(tensors, scratch / _TENSORS)
        _write({name: x for own in carried for name, x in own.items()}, scratch / _CARRIED)
        (scratch / _PROGRESS).write_text(json.dumps({**progress, "scaler": learner.scaler.state_dict()}))
        commit(scratch)
        for older in set(home.glob("step-*")) - {folder}:
            shutil.rmtree(older)

    scratch = team.once(lambda: begin(folder))
    try:
        if learner.settings.fsdp:
            _save_shards(tensors, scratch)
        team.once(finish)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load(folder: Path, learner: Learner) -> dict[str, Any]:
    """Restores the learner, and returns the `progress` that was saved with it."""
    tensors, progress = learner.tensors(), read_json(folder / _PROGRESS)
    try:
        if learner.settings.fsdp:
            _load_shards(tensors, folder)
        else:
            with safe_open(folder / _TENSORS, "pt") as file:
                for name, tensor in tensors.items():
                    tensor.copy_(file.get_tensor(name))
        carried = load_file(folder / _CARRIED, str(learner.team.device))
    except SafetensorError as error:
        raise ValueError(f"the checkpoint in {folder} is damaged: {error}") from error
    learner.job.carried |= {name: x.clone() for name, x in carried.items()}
    learner.scaler.load_state_dict(progress.pop("scaler"))
    return progress


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _save_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(
            tensors,
            storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True),
        )
    except dcp.CheckpointException as error:
        raise OSError(f"cannot write {folder}: {next(iter(error.failures.values()))[0]}") from error


def _load_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder / "shards")))
    except dcp.CheckpointException as error:
        raise SafetensorError(next(iter(error.failures.values()))[0]) from error
