"""The published ELMo format: TensorFlow's options.json and HDF5 weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fastlm.models.char_cnn import CHARACTER_COUNT
from fastlm.models.checkpoint import CONFIG, read_json
from fastlm.models.elmo_config import ELMoConfig

Reader = Callable[..., Tensor]  # (dataset's name, *its shape)


def load(folder: Path) -> tuple[ELMoConfig, dict[str, Tensor]]:
    """The config and state dict of the one published model in a folder."""
    config = _read_options(_only(folder, "*options*.json"))
    return config, _read_weights(_only(folder, "*weights*.hdf5"), config)


def _only(folder: Path, pattern: str) -> Path:
    found = sorted(folder.glob(pattern))
    if not found:
        raise FileNotFoundError(f"{folder} has neither {CONFIG} nor a published ELMo's {pattern}")
    if len(found) > 1:
        raise ValueError(
            f"{folder} has both {found[0].name} and {found[1].name}; give each ELMo its own folder"
        )
    return found[0]


def _read_options(path: Path) -> ELMoConfig:
    options = read_json(path)
    try:
        lstm, cnn = options["lstm"], options["char_cnn"]
        return ELMoConfig(
            hidden_size=lstm["dim"],
            projection_size=lstm["projection_dim"],
            layers=lstm["n_layers"],
            cell_clip=lstm.get("cell_clip"),
            proj_clip=lstm.get("proj_clip"),
            skip_connections=lstm["use_skip_connections"],
            character_size=cnn["embedding"]["dim"],
            filters=cnn["filters"],
            highways=cnn["n_highway"],
            activation=cnn["activation"],
            max_characters=cnn["max_characters_per_token"],
        )
    except KeyError as error:
        raise ValueError(f"{path} lacks the ELMo option {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold ELMo's options: {error}") from None


def _read_weights(path: Path, config: ELMoConfig) -> dict[str, Tensor]:
    import h5py

    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise OSError(f"{path} is damaged or is not an HDF5 file: {error}") from None

    def read(name: str, *shape: int) -> Tensor:
        if name not in file:
            raise ValueError(f"{path} lacks the weight {name}")
        if file[name].shape != shape:
            raise ValueError(f"{path}: {name} has shape {file[name].shape}, but the options imply {shape}")
        return torch.from_numpy(file[name][()])

    with file:
        weights = {f"encoder.{name}": weight for name, weight in _encoder(read, config).items()}
        for layer in range(config.layers):
            for direction, suffix in enumerate(["l0", "l0_reverse"]):
                cell = _cell(read, f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell", config)
                weights |= {f"lstms.{layer}.{name}_{suffix}": weight for name, weight in cell.items()}
    # The files hold no mix: it starts as the plain mean.
    return weights | {"mix.weights": torch.zeros(config.layers + 1), "mix.gamma": torch.ones(())}


def _encoder(read: Reader, config: ELMoConfig) -> dict[str, Tensor]:
    size, features = config.character_size, sum(count for _, count in config.filters)
    weights = {
        "embedding": torch.cat([torch.zeros(1, size), read("char_embed", CHARACTER_COUNT - 1, size)]),
        "bias": torch.cat([read(f"CNN/b_cnn_{i}", count) for i, (_, count) in enumerate(config.filters)]),
    }
    if features == config.projection_size:  # TensorFlow then has no projection
        weights["projection.weight"], weights["projection.bias"] = torch.eye(features), torch.zeros(features)
    else:
        weights["projection.weight"] = read(
            "CNN_proj/W_proj", features, config.projection_size
        ).T.contiguous()
        weights["projection.bias"] = read("CNN_proj/b_proj", config.projection_size)
    for i, (width, count) in enumerate(config.filters):
        weights[f"filters.{i}"] = (
            read(f"CNN/W_cnn_{i}", 1, width, size, count)[0].permute(2, 0, 1).contiguous()
        )
    for i in range(config.highways):
        parts = ("transform", "carry")  # despite its name, "carry" is the gate on the transform
        matrices = [read(f"CNN_high_{i}/W_{part}", features, features).T for part in parts]
        weights[f"highways.{i}.weight"] = torch.cat(matrices)
        weights[f"highways.{i}.bias"] = torch.cat(
            [read(f"CNN_high_{i}/b_{part}", features) for part in parts]
        )
    return weights


def _cell(read: Reader, group: str, config: ELMoConfig) -> dict[str, Tensor]:
    hidden, projection = config.hidden_size, config.projection_size
    from_input, from_state = read(f"{group}/W_0", 2 * projection, 4 * hidden).T.chunk(2, dim=1)
    bias = _in_torch_order(read(f"{group}/B", 4 * hidden))
    bias[hidden : 2 * hidden] += 1  # TensorFlow adds this to the forget gate as it runs
    return {
        "weight_ih": _in_torch_order(from_input),
        "weight_hh": _in_torch_order(from_state),
        "bias_ih": bias,
        "bias_hh": torch.zeros_like(bias),
        "weight_hr": read(f"{group}/W_P_0", hidden, projection).T.contiguous(),
    }


def _in_torch_order(gates: Tensor) -> Tensor:
    input_gate, candidate, forget, output = gates.chunk(4)
    return torch.cat([input_gate, forget, candidate, output])
