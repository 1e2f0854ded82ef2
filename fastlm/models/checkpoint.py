"""Model folders: finding one, reading its config and weights, and writing one safely."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastlm.models.families import FAMILIES

FORMAT_VERSION = 1
MODEL_TYPES = (*FAMILIES, "elmo")
CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# The tokenizer, and what sentence-transformers adds to a model.
COMPANIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)


def resolve(name: str | os.PathLike[str]) -> Path:
    """The folder of a model: `name` itself, or the Hub model of that name, downloaded if need be."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds the model")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {path}")
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class PatientBar(tqdm):  # stays hidden when everything is in the cache already
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    def fetch(*patterns: str) -> Path:
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=PatientBar))

    try:
        kind = read_json(fetch(CONFIG) / CONFIG).get("model_type")
        if kind not in MODEL_TYPES:  # before gigabytes of weights are fetched
            raise ValueError(f"{name} has model_type {kind!r}; fastlm loads {', '.join(MODEL_TYPES)}")
        return fetch(CONFIG, WEIGHTS, SHARD_INDEX, "model-*-of-*.safetensors", *COMPANIONS)
    except errors.GatedRepoError as error:
        raise PermissionError(f"{name} is gated: accept its terms on the Hub and log in") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model that you can read on the Hub; check its spelling"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError):
            problem = f"the Hub answered {cause.response.status_code}; check its spelling"
        else:
            problem = f"the Hub cannot be reached; check the network ({cause})"
        raise OSError(f"{name!r} is not a folder, has not been downloaded, and {problem}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path.parent} has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged: it should hold a JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, less its format version, which is checked."""
    config = read_json(folder / CONFIG)
    version = config.pop("fastlm_format", FORMAT_VERSION)
    if not isinstance(version, int):
        raise ValueError(f"{folder / CONFIG} is damaged: fastlm_format must be an integer, not {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(f"{folder} has format {version}; this fastlm reads up to {FORMAT_VERSION}: upgrade")
    return config


def read_companions(folder: Path) -> dict[str, bytes]:
    """The files that travel with a model, by their path within the folder."""
    paths = [path for pattern in COMPANIONS for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class Weights(Mapping[str, Tensor]):
    """A folder's tensors, each read into memory of its own when asked for. `shapes` reads none of them."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._files = {}
        for path in _weight_files(folder):
            try:
                file = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or incomplete: {error}") from error
            self.metadata |= file.metadata() or {}
            for name in file.offset_keys():
                self._files[name] = file
                self.shapes[name] = tuple(file.get_slice(name).get_shape())

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / SHARD_INDEX).exists():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS} (pickled weights such as .bin are never read)")
    shards = read_json(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise ValueError(f"{folder / SHARD_INDEX} is damaged: weight_map should name files beside it")
    return [folder / name for name in sorted(set(shards.values()))]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave its file readable by the owner alone
        yield scratch
        scratch.chmod(mode)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write(
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    companions: Mapping[str, bytes] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a model folder. Each file is replaced whole or not at all, and the config comes last."""
    folder = Path(os.path.expanduser(folder))
    text = json.dumps({**config, "fastlm_format": FORMAT_VERSION}, indent=2, sort_keys=True) + "\n"
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(folder / WEIGHTS) as scratch:
        try:
            save_file(on_host, scratch, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise OSError(f"cannot write {folder / WEIGHTS}: {error}") from error
    for name, content in {**(companions or {}), CONFIG: text.encode()}.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
