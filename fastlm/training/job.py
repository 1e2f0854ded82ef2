"""What an objective gives the training loop, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn


class MicroBatch(NamedTuple):
    """Rows that go through the model at once, built on the host but not yet run.

    `loss()` runs them and returns their mean loss; the loop calls it once, in training mode, under autocast
    and with PyTorch's generator seeded. It must not read values back from the device.
    `labels` is how many predictions that mean is over, and so its weight among a step's micro-batches.
    `tokens` is only for the speed that is reported.
    """

    loss: Callable[[], Tensor]
    labels: int
    tokens: int


@dataclass(kw_only=True)
class Job:
    """A model and what it is to learn.

    model: in float32, on any device. Parameters that the loss does not use must have `requires_grad` off.
    batch: `batch(step, part, parts)` is one of `parts` shares, such as `rows[part::parts]`, of the batch of
        `step` (from 0). It depends on its arguments alone. A step's whole batch is thus the same however many
        processes and micro-batches divide it. A share that would be empty takes any row, with `labels=0`.
    evaluate: returns held-out metrics by name, with the training loss's counterpart as "loss". Every process
        calls it, in evaluation mode, in float32 and without gradients; all must do the same work.
    save: `save(model, folder)` writes the trained model into an empty folder, in one process. Use the model
        that it is handed: under FSDP that is a whole copy of the sharded one.
    evaluate_first: whether to evaluate before the first step too.
    carried: tensors that one step leaves for the next, such as a recurrent state; checkpoints keep them.
    capture: records CUDA graphs for the losses to replay, if `Settings.cuda_graph` asks. It is called once,
        under autocast, when the model is on its device.
    """

    model: nn.Module
    batch: Callable[[int, int, int], MicroBatch]
    evaluate: Callable[[], Mapping[str, float]]
    save: Callable[[Any, Path], None]
    evaluate_first: bool = True
    carried: dict[str, Tensor] = field(default_factory=dict)
    capture: Callable[[], None] | None = None


@dataclass(frozen=True)
class Result:
    """A finished run. `before` and `after` are held-out metrics; one that is not finite is None."""

    folder: Path
    parameters: int
    backend: str
    tokens_per_second: float
    skipped_steps: int
    before: dict[str, Any]
    after: dict[str, Any]
