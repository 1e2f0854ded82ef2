"""A model as one process, DistributedDataParallel or FSDP2 runs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastlm.nn.transformer import TransformerBlock
from fastlm.ops.clip import is_sharded
from fastlm.training.team import Team


class _Root(nn.Module):
    """DDP and FSDP hook a module's forward. This one runs any function that uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Replicated:
    """Every process has the whole model. Gradients are averaged over the processes."""

    def __init__(self, model: nn.Module, team: Team) -> None:
        self.model = model.to(team.device)
        self._root: Any = _Root(model)
        if team.launched:
            self._root = DistributedDataParallel(self._root, gradient_as_bucket_view=True)
        self._launched = team.launched

    def run(self, work: Callable[[], Any]) -> Any:
        return self._root(work) if torch.is_grad_enabled() else work()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward passes."""
        return self._root.no_sync() if self._launched and not last else nullcontext()

    def finish_gradients(self) -> None:
        """Follows a step's last backward pass."""

    def whole(self) -> nn.Module:
        """The model as a plain module, in the first process at least. Every process calls this."""
        return self.model


class Sharded(Replicated):
    """Each process keeps a slice of every weight, gradient and moment, and gathers a block at a time."""

    def __init__(self, model: nn.Module, team: Team) -> None:
        from torch.distributed.fsdp import fully_shard

        self.model, self._team, self._launched = model, team, False
        self._copy = deepcopy(model).cpu() if team.rank == 0 else model
        mesh = dist.device_mesh.init_device_mesh(team.device.type, (team.size,))
        self._scalars = [x for x in model.parameters() if x.dim() == 0]  # which FSDP cannot cut
        for scalar in self._scalars:
            scalar.data = scalar.data.to(team.device)
        self._root = _Root(model)
        blocks = [module for module in model.modules() if isinstance(module, TransformerBlock)]
        for module in [*blocks, self._root]:
            fully_shard(module, mesh=mesh, ignored_params=set(self._scalars))

    def run(self, work: Callable[[], Any]) -> Any:
        result = self._root(work)
        if not torch.is_grad_enabled():  # otherwise the backward pass does it
            self._root.reshard()
        return result

    def finish_gradients(self) -> None:
        for grad in (x.grad for x in self._scalars if x.grad is not None):
            dist.all_reduce(grad.div_(self._team.size))

    def whole(self) -> nn.Module:
        targets = self._copy.state_dict()
        for name, tensor in self.model.state_dict().items():
            tensor = gathered(tensor)
            if self._team.rank == 0:
                targets[name].copy_(tensor)
        return self._copy


def gathered(x: Any) -> Tensor:
    return x.full_tensor() if is_sharded(x) else x
