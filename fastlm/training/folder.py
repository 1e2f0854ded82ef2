"""The output folder: checked before training, and filled only once every file is whole."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def claim(folder: Path, overwrite: bool) -> None:
    """Creates the folder, or raises if a model could not or should not be saved there."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; --out must name a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}") from error
    if not overwrite and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; choose another --out, or pass --overwrite")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A place to write files, which then move into `folder`. Files of other names are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix="unfinished-", dir=folder))
    yield stage
    files = list(stage.iterdir())
    if not overwrite and any((folder / file.name).exists() for file in files):
        raise FileExistsError(f"another model was saved in {folder} during training; this one is in {stage}")
    for file in files:
        file.replace(folder / file.name)
    stage.rmdir()
