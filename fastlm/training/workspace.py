"""The output folder. Whenever a run is killed, what it leaves there can be resumed."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fastlm.models.checkpoint import CONFIG, SHARD_INDEX, read_companions, read_json, replacing

FORMAT_VERSION = 1
RECORD = "training.json"


class Workspace:
    """Keeps an unfinished run in `state`, a subfolder that goes once the model has moved out of it."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self.folder, self.state = folder, folder / "training-state"
        self._identity = json.loads(json.dumps(identity, default=str))
        self._marker, self._staged = self.state / RECORD, self.state / "model"
        self._lock: BinaryIO | None = None

    def claim(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Takes the folder or refuses it. Returns the recorded result if the run to resume has finished."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file; --out must name a folder")
        records = [path for path in (self._marker, self.folder / RECORD) if resume and path.exists()]
        if records:
            self._check_same_run(records[0])
        elif not overwrite:
            self._check_unused()
        self._take_lock()
        if not records:
            self._clear()
            with replacing(self._marker) as scratch:
                scratch.write_text(self._record())
        elif self._marker.exists() and self._staged.exists():
            self._move_out()
        return None if self._marker.exists() else read_json(self.folder / RECORD)["result"]

    def release(self, keep: bool) -> None:
        """Unlocks the folder; clears a run that has ended, or that has nothing saved and is not to `keep`."""
        if self._lock is not None:
            saved = self._staged.exists() or any(self.state.glob("step-*"))
            if not (self._marker.exists() and (keep or saved)):
                self._clear()
                shutil.rmtree(self.state, ignore_errors=True)
            self._lock.close()

    @contextmanager
    def publishing(self, result: Mapping[str, Any]) -> Iterator[Path]:
        """A place to write the model, whose files move into the folder once they are all whole."""
        with building(self._staged) as stage:
            yield stage
            files = [path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file()]
            (stage / RECORD).write_text(self._record(result=result, files=sorted(files)))
        self._move_out()

    def _record(self, **more: Any) -> str:
        return json.dumps({"fastlm_format": FORMAT_VERSION, "run": self._identity, **more}, indent=2) + "\n"

    def _check_same_run(self, path: Path) -> None:
        record = read_json(path)
        if record.get("fastlm_format") != FORMAT_VERSION:
            raise ValueError(f"{path} was written by another release of fastlm; resume with that one")
        theirs, ours = record.get("run", {}), self._identity
        for name in {**ours, **theirs}:
            if theirs.get(name) != ours.get(name):
                raise ValueError(
                    f"cannot resume {self.folder}: it began with {name} {theirs.get(name)}, and now that is "
                    f"{ours.get(name)}; give the same files and options"
                )

    def _check_unused(self) -> None:
        if self._marker.exists():
            raise FileExistsError(f"{self.folder} holds an unfinished run; pass --resume, or --overwrite")
        if self.folder.exists() and any(path != self.state for path in self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} is not empty; choose another --out, or pass --overwrite")

    def _take_lock(self) -> None:
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock = (self.state / "lock").open("ab")
        except OSError as error:
            raise OSError(f"cannot write to {self.folder}: {error.strerror}") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise FileExistsError(f"another run is training in {self.folder}") from None
        self._lock = lock

    def _clear(self) -> None:
        self._marker.unlink(missing_ok=True)  # first, so that a half-cleared run is never resumed
        for path in self.state.iterdir():
            if path.is_dir():
                shutil.rmtree(path)

    def _move_out(self) -> None:
        """Can be repeated after a kill. The record moves last."""
        if (self._staged / RECORD).exists():
            files = read_json(self._staged / RECORD)["files"]
            for name in self._earlier_files() - set(files):
                (self.folder / name).unlink(missing_ok=True)
            for name in [*files, RECORD]:
                if (self._staged / name).exists():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._staged / name).replace(self.folder / name)
            _flush(self.folder)
        self._marker.unlink()

    def _earlier_files(self) -> set[str]:
        """Those of a model that is being replaced, which would pass for the new one's."""
        if not (self.folder / CONFIG).exists():
            return set()
        record = read_json(self.folder / RECORD) if (self.folder / RECORD).exists() else {}
        own = {path.name for path in self.folder.iterdir() if path.name in record.get("files", ())}
        return {*own, *read_companions(self.folder), SHARD_INDEX}


def begin(folder: Path) -> Path:
    """An empty scratch folder, which `commit` turns into `folder`."""
    scratch = folder.with_suffix(".part")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    return scratch


def commit(scratch: Path) -> None:
    for path in [*scratch.rglob("*"), scratch]:
        _flush(path)
    scratch.rename(scratch.with_suffix(""))
    _flush(scratch.parent)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` once it is whole and on the disk."""
    scratch = begin(folder)
    try:
        yield scratch
        commit(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
