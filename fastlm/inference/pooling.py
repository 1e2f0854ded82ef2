"""From token vectors to one vector a text, as a sentence-transformers checkpoint's own files ask."""

from collections.abc import Callable
from functools import partial

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.text.tokenizer_files import Files, settings


def _weighted_mean(hidden: Tensor, lengths: Tensor) -> Tensor:
    weights = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
    return (hidden * weights).sum(1) / (lengths * (lengths + 1) // 2)


def _maximum(hidden: Tensor, lengths: Tensor) -> Tensor:
    padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths
    return hidden.masked_fill(padding[..., None], -torch.inf).amax(1)


# Each takes (batch, length, width), zero on padding, and lengths (batch, 1).
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, _: hidden[:, 0],
    "max": _maximum,
    "mean": lambda hidden, lengths: hidden.sum(1) / lengths,
    "mean_sqrt_len_tokens": lambda hidden, lengths: hidden.sum(1) / lengths.sqrt(),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda hidden, lengths: hidden.take_along_dim(lengths[..., None] - 1, 1)[:, 0],
}
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": torch.nn.Identity(),
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
}


class Pooling:
    """Without such files: the mean over tokens, up to the model's own limit."""

    def __init__(self, files: Files, width: int, limit: int, device: torch.device) -> None:
        text, whole = (
            settings(files, name)
            for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
        )
        stated = text.get("max_seq_length") or settings(files, "tokenizer_config.json").get(
            "model_max_length"
        )
        self.limit = int(min(limit, stated or limit))
        self.lowercase = bool(text.get("do_lower_case"))
        self.prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
        self.modes, self.width = ["mean"], width
        self.steps: list[Callable[[Tensor], Tensor]] = []
        try:
            for module in settings(files, "modules.json", list):
                self._add(module["type"].rpartition(".")[2], module["path"], files, device)
        except (KeyError, TypeError, safetensors.SafetensorError) as error:
            raise ValueError(f"the model's sentence-transformers files are incomplete: {error}") from None

    def __call__(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        pooled = [_MODES[mode](hidden.float(), lengths[:, None]) for mode in self.modes]
        vectors = pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors

    def _add(self, kind: str, path: str, files: Files, device: torch.device) -> None:
        config = settings(files, f"{path}/config.json")
        if kind == "Pooling":
            flagged = [
                mode for mode, flag in zip(_MODES, _FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")
            ]
            modes = config.get("pooling_mode") or flagged
            self.modes = [modes] if isinstance(modes, str) else modes
            if not self.modes or set(self.modes) - _MODES.keys():
                raise ValueError(f"the model's {path}/config.json is missing or names no known pooling")
            if self.prompt and not config.get("include_prompt", True):
                raise ValueError("pooling that leaves out the default prompt is not implemented")
            self.width *= len(self.modes)
        elif kind == "Dense":
            weights = safetensors.torch.load(files[f"{path}/model.safetensors"])
            layer = {name.removeprefix("linear."): x.to(device, torch.float32) for name, x in weights.items()}
            for_texts = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
            activation = config["activation_function"].rpartition(".")[2]
            if activation not in _ACTIVATIONS or config.get("use_residual") or not for_texts:
                raise ValueError(
                    f"the options of the sentence-transformers module {path} are not implemented"
                )
            self.steps += [partial(F.linear, **layer), _ACTIVATIONS[activation]]
            self.width = len(layer["weight"])
        elif kind == "Normalize":
            self.steps.append(F.normalize)
        elif kind not in ("Transformer", "Dropout"):
            raise ValueError(f"the sentence-transformers module {kind} is not implemented")
