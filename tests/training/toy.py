"""A regression with dropout, uneven micro-batches and a carried state, for testing the loop."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from fastlm.training.loop import Job, MicroBatch, Run, Settings

SETTINGS = Settings(
    steps=6, learning_rate=0.05, device="cpu", precision="float32", log_every=1, progress=False
)


def fit(out, *, resume=False, overwrite=False, hook=None, noisy=True, identity=None, **settings):
    """`hook(step, model)` runs as each batch is built, and may return a factor for its loss."""
    options = {"resume": resume, "overwrite": overwrite}
    with Run(out, replace(SETTINGS, **settings), identity or {}, **options) as run:
        layers = torch.nn.Linear(4, 300), torch.nn.Dropout(0.5 * noisy), torch.nn.Linear(300, 1)
        model, carried = torch.nn.Sequential(*layers), {}

        def batch(step, part, parts):
            rows = torch.randn(4, 4, generator=torch.Generator().manual_seed(step))[part::parts]
            factor = (hook and hook(step, model)) or 1

            def loss():
                carried["sum"] = carried.get("sum", 0) + rows.mean() * noisy
                return (model(rows) - rows[:, :1] - carried["sum"]).square().mean() * factor

            return MicroBatch(loss, len(rows), len(rows))

        def save(model, folder):
            save_file(model.state_dict(), folder / "model.safetensors")
            (folder / "config.json").write_text("{}")

        def evaluate():
            return {"loss": model(torch.eye(4)).square().mean()}

        return run.fit(Job(model=model, batch=batch, evaluate=evaluate, save=save, carried=carried))


def weights(folder):
    return load_file(folder / "model.safetensors")


def same_weights(one, other):
    return (one / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()


def metrics(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]
