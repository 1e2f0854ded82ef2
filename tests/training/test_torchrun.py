import os
import socket
import subprocess
import sys

import pytest

import fastlm
from tests.training.tiny import TEXTS, pretrain
from tests.training.toy import metrics, same_weights
from tests.training.two_processes import SETTINGS

pytestmark = pytest.mark.exhaustive


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", *arguments]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *launch]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    torchrun("tests.training.two_processes", home)
    for kind in ("elmo", "gpt", "bert"):
        pretrain(kind, home / kind, **SETTINGS)
    return home


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["elmo", "gpt", "bert"])
def test_two_processes_follow_one_and_resume_exactly(home, kind, mode):
    alone, shared = home / kind, home / f"{kind}-{mode}"
    for name in ("loss", "gradient_norm", "held_out_loss"):
        assert metrics(shared, name) == pytest.approx(metrics(alone, name), rel=1e-4)
    assert any(metrics(shared, "clipped_share"))
    ours, theirs = (fastlm.load(folder).embed("a target list").tolist() for folder in (shared, alone))
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert same_weights(shared, home / f"{kind}-{mode}-resumed")


def test_the_command_runs_under_torchrun_and_reports_once(tmp_path):
    (tmp_path / "text").write_text(TEXTS[0])
    options = ["--steps=2", "--device=cpu", "--fsdp", f"--out={tmp_path / 'model'}"]
    assert torchrun("fastlm", "train", "gpt", tmp_path / "text", *options).count("saved in") == 1
