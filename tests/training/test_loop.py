import math
import os
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fastlm.training.monitor import Monitor
from tests.training.toy import SETTINGS, fit, metrics, same_weights, weights

DRAW = Monitor.draw


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    monkeypatch.setattr(Monitor, "draw", lambda _: None)


def at(step, action):
    return lambda now, model: action() if now == step else None


def interrupted(out, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(out, hook=at(2, lambda: signal.raise_signal(signal.SIGINT)), **options)


@pytest.mark.parametrize(("decay", "late"), [("cosine", 0.1 + 0.45 * (1 - 0.5**0.5)), ("linear", 0.325)])
def test_the_rate_rises_to_its_peak_and_decays(decay, late):
    settings = replace(SETTINGS, steps=104, warmup_steps=4, learning_rate=1.0, decay=decay)
    rates = [settings.rate(step) for step in (0, 1, 3, 4, 54, 79, 104)]
    assert rates == pytest.approx([0.25, 0.5, 1, 1, 0.55, late, 0.1])


@pytest.mark.parametrize(
    "wrong",
    [{"steps": 0}, {"learning_rate": math.nan}, {"max_grad_norm": 0}, {"precision": "int4"}, {"seed": -1}],
    ids=str,
)
def test_bad_settings_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        replace(SETTINGS, **wrong)


def test_uneven_micro_batches_weigh_every_label_alike(tmp_path):
    for pieces in (1, 3):
        fit(tmp_path / str(pieces), noisy=False, accumulate=pieces)
    for name in ("loss", "gradient_norm"):
        assert metrics(tmp_path / "3", name) == pytest.approx(metrics(tmp_path / "1", name), rel=1e-4)


def test_a_run_leaves_its_model_metrics_and_curves(tmp_path, monkeypatch):
    monkeypatch.setattr(Monitor, "draw", DRAW)
    result = fit(tmp_path, max_grad_norm=20.0, eval_every=4)
    files = {"config.json", "model.safetensors", "training.json", "metrics.jsonl", "curves.png"}
    assert set(os.listdir(tmp_path)) == files
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    first, _, last = metrics(tmp_path, "held_out_loss")
    assert (result.before, result.after) == ({"loss": first}, {"loss": last})
    assert metrics(tmp_path, "clipped_share") == [norm > 20 for norm in metrics(tmp_path, "gradient_norm")]
    assert set(metrics(tmp_path, "clipped_share")) == {0, 1}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("stop", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_step_and_resuming_is_exact(tmp_path, stop, error, precision):
    handler, steps, options = signal.getsignal(stop), [], {"precision": precision, "steps": 12}
    unbroken = fit(tmp_path / "a", **options)
    with pytest.raises(error):
        fit(tmp_path / "b", hook=at(7, lambda: signal.raise_signal(stop)), **options)
    resumed = fit(tmp_path / "b", resume=True, hook=lambda step, _: steps.append(step), **options)
    assert steps == [8, 9, 10, 11]
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert (resumed.before, resumed.skipped_steps) == (unbroken.before, unbroken.skipped_steps)
    assert signal.getsignal(stop) == handler


@pytest.mark.exhaustive
def test_a_kill_at_any_file_operation_loses_nothing(tmp_path):
    command = [sys.executable, "-m", "tests.training.kill_everywhere", tmp_path]
    run = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert int(run.stdout) > 50


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    fit(tmp_path / "a")
    limits, steps = resource.getrlimit(resource.RLIMIT_FSIZE), []
    fill = at(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1])))
    try:
        with pytest.raises(OSError, match=r"cannot write .*--resume"):
            fit(tmp_path / "b", save_every=2, hook=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    fit(tmp_path / "b", resume=True, hook=lambda step, _: steps.append(step))
    assert steps == [2, 3, 4, 5]
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path):
    seen = []

    def hook(step, model):
        seen.append(model[0].weight.clone())
        return math.inf if step == 2 else 1

    assert fit(tmp_path, hook=hook).skipped_steps == 1
    assert [torch.equal(*seen[step : step + 2]) for step in (1, 2, 3)] == [False, True, False]
    assert metrics(tmp_path, "loss")[2] is None


def test_a_streak_of_skipped_steps_stops_with_the_parameters_name(tmp_path):
    def spoil(step, model):
        if step == 3:
            model[0].bias.register_hook(lambda grad: grad * math.nan)

    with pytest.raises(ValueError, match=r"step 23: the gradient of 0\.bias is not finite"):
        fit(tmp_path, steps=50, hook=spoil)


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_in_use_is_left_alone(tmp_path, resume):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        fit(tmp_path, resume=resume)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_overwriting_replaces_a_models_files_at_the_end_and_no_others(tmp_path):
    for name in ("config.json", "vocab.txt", "notes.txt"):
        (tmp_path / name).write_text("old")
    interrupted(tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "old"
    fit(tmp_path, resume=True)
    assert weights(tmp_path)
    assert [path.name for path in tmp_path.glob("*.txt")] == ["notes.txt"]


def test_an_unfinished_run_is_neither_restarted_nor_changed_unasked(tmp_path):
    interrupted(tmp_path, identity={"text": "a"})
    with pytest.raises(FileExistsError, match="--resume"):
        fit(tmp_path, identity={"text": "a"})
    with pytest.raises(ValueError, match="text a, and now that is b"):
        fit(tmp_path, resume=True, identity={"text": "b"})
    with pytest.raises(ValueError, match="steps 6, and now that is 7"):
        fit(tmp_path, resume=True, identity={"text": "a"}, steps=7)
    assert len(list(tmp_path.glob("*/step-*"))) == 1


def test_resuming_a_finished_run_trains_no_more(tmp_path):
    assert fit(tmp_path) == fit(tmp_path, resume=True, hook=lambda *_: pytest.fail("it trained"))


def test_a_second_run_cannot_take_a_folder_that_is_being_trained_in(tmp_path):
    def intrude():
        with pytest.raises(FileExistsError, match="another run"):
            fit(tmp_path / "a", overwrite=True)

    fit(tmp_path / "a", hook=at(1, intrude))
    fit(tmp_path / "b")
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_damaged_checkpoint_is_named_and_kept(tmp_path):
    interrupted(tmp_path)
    (tensors,) = tmp_path.rglob("tensors.safetensors")
    os.truncate(tensors, 100)
    with pytest.raises(ValueError, match="is damaged"):
        fit(tmp_path, resume=True)
    assert tensors.exists()
