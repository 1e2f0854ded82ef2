"""ELMo: word vectors from a forward and a backward language model that share a character encoder."""

import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastlm.models import checkpoint, elmo_official
from fastlm.models.char_cnn import BEGIN_SENTENCE, END_SENTENCE, CharacterCNN, spell
from fastlm.models.elmo_config import SIZES, ELMoConfig
from fastlm.nn import LSTM
from fastlm.ops.cross_entropy import linear_cross_entropy
from fastlm.ops.dropout import dropout
from fastlm.ops.schedule import Schedule

State = tuple[Tensor, Tensor]  # h and c, laid out as torch.nn.LSTM's: (layers * 2, batch, size)


class ELMoOutput(NamedTuple):
    layers: Tensor  # (layers + 1, batch, tokens, 2 * projection): [forward, backward], zero on padding
    mixed: Tensor  # (batch, tokens, 2 * projection)
    mask: Tensor  # (batch, tokens), True on words
    state: State


class ScalarMix(nn.Module):
    """A learned, softmax-weighted sum of layers, times a learned scale."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(layers))
        self.gamma = nn.Parameter(torch.ones(()))

    def forward(self, layers: Tensor) -> Tensor:
        return torch.tensordot((self.gamma * self.weights.softmax(0)).to(layers.dtype), layers, dims=1)


class ELMo(nn.Module):
    """Takes an ELMoConfig, or the name of a published size: "small", "medium" or "original".

    `options` replace fields of the config.
    """

    start_h: Tensor | None
    start_c: Tensor | None

    def __init__(self, config: ELMoConfig | str = "small", **options: Any) -> None:
        super().__init__()
        if isinstance(config, str) and config not in SIZES:
            raise ValueError(f"ELMo has no size {config!r}; choose from {', '.join(SIZES)}")
        self.config = config = replace(SIZES[config] if isinstance(config, str) else config, **options)
        self.encoder = CharacterCNN(config)
        # One module a layer: a stacked bidirectional LSTM would feed each direction the other's outputs.
        self.lstms = nn.ModuleList(_both_directions(config) for _ in range(config.layers))
        self.mix = ScalarMix(config.layers + 1)
        self.softmax = nn.Linear(config.projection_size, config.vocab_size) if config.vocab_size else None
        for name, size in (("start_h", config.projection_size), ("start_c", config.hidden_size)):
            self.register_buffer(name, torch.zeros(2 * config.layers, 1, size) if config.warm_start else None)
        self._markers = spell([BEGIN_SENTENCE, END_SENTENCE], config.max_characters).tolist()
        self.companions: dict[str, bytes] = {}  # the tokenizer's files, which save_pretrained writes too

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> "ELMo":
        """Loads a saved model, or a folder with the published options and weights, in evaluation mode."""
        folder = checkpoint.resolve(name)
        weights: Mapping[str, Tensor]
        if (folder / checkpoint.CONFIG).exists():
            config, weights = _read_config(folder), checkpoint.Weights(folder)
        else:
            config, weights = elmo_official.load(folder)
        with torch.device("meta"):
            model = cls(config, **options)
        target = torch.get_default_device() if device is None else device
        state = {key: weights[key].to(target, dtype) for key in weights}
        try:
            model.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(f"cannot load {name}: {textwrap.shorten(str(error), 300)}") from error
        model.companions = checkpoint.read_companions(folder)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        config = {"model_type": "elmo", **asdict(self.config)}
        checkpoint.write(folder, config, self.state_dict(), self.companions)

    @property
    def device(self) -> torch.device:
        return self.mix.gamma.device

    def encode(self, sentences: Sequence[Sequence[str]]) -> Tensor:
        """Lists of words to character ids, (batch, tokens, max_characters), zero on padding.

        Leave them on the host, whatever the model's device: that is where repeated words are found.
        """
        if any(isinstance(sentence, str) for sentence in sentences):
            raise TypeError("encode takes a list of sentences, each a list of words: [text.split()]")
        lengths = torch.tensor([len(sentence) for sentence in sentences], dtype=torch.int64)
        mask = torch.arange(max(map(len, sentences), default=0)) < lengths[:, None]
        characters = torch.zeros(*mask.shape, self.config.max_characters, dtype=torch.int64)
        characters[mask] = spell((word for words in sentences for word in words), self.config.max_characters)
        return characters

    def forward(self, characters: Tensor, state: State | None = None) -> ELMoOutput:
        """Reads each sentence between its markers, from `state` or else from the model's start state."""
        self._check_characters(characters, "batch", "tokens")
        characters = characters.cpu()
        mask = characters[..., 0] != 0
        if not torch.compiler.is_compiling() and (mask[:, 1:] > mask[:, :-1]).any():
            raise ValueError("ELMo's padding must follow each sentence's words; use ELMo.encode")
        lengths = mask.sum(1)
        framed = F.pad(characters.long(), (0, 0, 1, 1))
        framed[:, 0], framed[torch.arange(len(framed)), lengths + 1] = torch.tensor(self._markers)
        words = self.encoder(Schedule.of(framed, lengths + 2, batch_first=True).pack(framed))

        mask = mask.to(self.device, non_blocking=True)
        schedule = Schedule.of(F.pad(mask, (1, 1)), lengths + 2, batch_first=True)
        packed, state = self._stacks(words[:, None].expand(-1, 2, -1), state, schedule, (False, True))
        layers = torch.stack([schedule.unpack(layer.flatten(1))[:, 1:-1] for layer in packed])
        layers.masked_fill_(~mask[..., None], 0)  # the end markers of all but the longest sentences
        return ELMoOutput(layers, self.mix(layers), mask, state)

    def language_model_loss(
        self,
        characters: Tensor,
        labels: Tensor,
        state: State | None = None,
        cross_entropy: Callable[..., Tensor] = linear_cross_entropy,
    ) -> tuple[Tensor, State]:
        """Both directions' negative log-likelihood, per prediction, on one window of running text.

        characters (2, batch, steps, max_characters) and labels (2, batch, steps) hold the forward stream and
        then the backward one, which is already reversed. A label is the id of the next word in its stream.
        `cross_entropy` lets a sampled softmax stand in for the full one.
        """
        if self.softmax is None:
            raise ValueError("this ELMo has no softmax over words (vocab_size is 0), so it has no loss")
        self._check_characters(characters, "direction", "batch", "steps")
        if len(characters) != 2 or labels.shape != characters.shape[:3]:
            raise ValueError(
                "characters and labels must both start (2, batch, steps), "
                f"not {tuple(characters.shape)} and {tuple(labels.shape)}"
            )
        _, batch, steps, _ = characters.shape
        words = self.encoder(characters.transpose(0, 2).flatten(0, 2)).unflatten(0, (steps * batch, 2))
        layers, state = self._stacks(words, state, Schedule(steps, batch), (False, False))
        targets = labels.transpose(0, 2).flatten(0, 1)
        loss = cross_entropy(self._dropout(layers[-1]), self.softmax.weight, targets, bias=self.softmax.bias)
        return loss, state

    @torch.no_grad()
    def warm_up(self, sentences: Sequence[Sequence[str]]) -> None:
        """Reads the sentences in turn and keeps the state reached as the start of every later call.

        Training carries state across sentences, so zeros are a start that the model has hardly met.
        """
        if not sentences:
            raise ValueError("warm_up needs at least one sentence")
        was_training, state = self.training, None
        self.eval()
        for sentence in sentences:
            output = self(self.encode([sentence]), state)
            state = output.state
        self.train(was_training)
        self.start_h, self.start_c = output.state
        self.config.warm_start = True

    def _stacks(
        self, x: Tensor, state: State | None, schedule: Schedule, reverse: tuple[bool, bool]
    ) -> tuple[list[Tensor], State]:
        """Packed (tokens, direction, projection) word vectors to each layer's outputs, and the last state."""
        state = self._initial_state(state, schedule)
        layers, finals = [x], []
        for index, lstm in enumerate(self.lstms):
            assert isinstance(lstm, LSTM)
            initial = None if state is None else tuple(part[2 * index : 2 * index + 2] for part in state)
            inputs = self._dropout(layers[-1])
            outputs, final = lstm.run_layer(0, inputs, initial, schedule, reverse)
            layers.append(outputs + inputs if index and self.config.skip_connections else outputs)
            finals.append(final)
        h, c = (schedule.unsort_state(torch.cat(parts)) for parts in zip(*finals, strict=True))
        return layers, (h, c)

    def _initial_state(self, state: State | None, schedule: Schedule) -> State | None:
        """The caller's state, the warmed one or None for zeros, with rows in the schedule's order."""
        config, batch = self.config, schedule.batch
        if state is None:
            if self.start_h is None or self.start_c is None:
                return None
            state = self.start_h.expand(-1, batch, -1), self.start_c.expand(-1, batch, -1)
        shapes = [(2 * config.layers, batch, size) for size in (config.projection_size, config.hidden_size)]
        if (found := [tuple(part.shape) for part in state]) != shapes:
            raise ValueError(f"the state must be (h, c) with shapes {shapes}, not {found}")
        return schedule.sort_state(state[0]), schedule.sort_state(state[1])

    def _dropout(self, x: Tensor) -> Tensor:
        return dropout(x, self.config.dropout) if self.training else x

    def _check_characters(self, characters: Tensor, *axes: str) -> None:
        if not isinstance(characters, Tensor) or characters.dtype not in (torch.int64, torch.int32):
            raise TypeError("ELMo takes a tensor of character ids; ELMo.encode makes one from lists of words")
        if characters.shape[len(axes) :] != (self.config.max_characters,):
            expected = ", ".join([*axes, str(self.config.max_characters)])
            raise ValueError(f"character ids must have shape ({expected}), not {tuple(characters.shape)}")


def _read_config(folder: Path) -> ELMoConfig:
    fields = checkpoint.read_config(folder)
    if (kind := fields.pop("model_type", None)) != "elmo":
        raise ValueError(f"{folder} holds a model of type {kind!r}, not an ELMo")
    try:
        return ELMoConfig(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder / checkpoint.CONFIG} is damaged: {error}") from error


def _both_directions(config: ELMoConfig) -> LSTM:
    size, hidden = config.projection_size, config.hidden_size
    lstm = LSTM(
        size,
        hidden,
        proj_size=size,
        bidirectional=True,
        cell_clip=config.cell_clip,
        proj_clip=config.proj_clip,
    )
    for name, parameter in lstm.named_parameters():
        (nn.init.zeros_ if name.startswith("bias") else nn.init.xavier_uniform_)(parameter)
        if name.startswith("bias_ih"):
            nn.init.ones_(parameter[hidden : 2 * hidden])  # the forget gate starts open
    return lstm
