"""Run by torchrun: trains each model unbroken, and again with SIGTERM to the second process alone."""

import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from fastlm.training.monitor import Monitor
from tests.training.tiny import pretrain

SETTINGS = {"steps": 5, "dropout": 0.0, "samples": 20, "device": "cpu", "max_grad_norm": 0.3}


def stop_at_two(_, step):
    if step == 2 and dist.get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    home, Monitor.draw = Path(sys.argv[1]), lambda _: None
    dist.init_process_group("gloo")
    for kind in ("elmo", "gpt", "bert"):
        for mode in ("ddp", "fsdp"):
            settings = {**SETTINGS, "accumulate": 2, "fsdp": mode == "fsdp"}
            pretrain(kind, home / f"{kind}-{mode}", **settings)
            with patch.object(Monitor, "advance", stop_at_two), pytest.raises(SystemExit):
                pretrain(kind, home / f"{kind}-{mode}-resumed", **settings)
            assert list(home.glob(f"{kind}-{mode}-resumed/*/step-*2"))
            pretrain(kind, home / f"{kind}-{mode}-resumed", resume=True, **settings)
    dist.destroy_process_group()
