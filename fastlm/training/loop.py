"""The one training loop, for every objective.

    settings = Settings(steps=1000, learning_rate=2e-5, decay="linear", final_rate=0)
    identity = {"model": name, "text": fingerprint([path]), "batch_size": 32}
    with Run(out, settings, identity, resume=resume, overwrite=overwrite) as run:
        model = ...  # built here, so that the seed decides its new weights
        result = run.fit(Job(model=model, batch=batch, evaluate=evaluate, save=save))

`Job`, `MicroBatch` and `Result` are described in job.py, and `Settings` in settings.py. The loop supplies the
schedule, accumulation weighted by labels, mixed precision, clipping, skipping of non-finite steps, progress,
metrics.jsonl, curves.png, checkpoints, signals, exact resumption and, under torchrun, DDP or FSDP2.
"""

import hashlib
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from fastlm.ops.backends import describe
from fastlm.training.fitting import Fitting
from fastlm.training.job import Job, MicroBatch, Result
from fastlm.training.learner import Learner
from fastlm.training.monitor import Monitor
from fastlm.training.settings import Settings
from fastlm.training.team import Team
from fastlm.training.workspace import Workspace

__all__ = ["Job", "MicroBatch", "Result", "Run", "Settings", "fingerprint"]


class Run:
    """A training run that ends as a model in the folder `out`. Use it in a `with` statement.

    Entering it joins torchrun's other processes, seeds PyTorch and claims the folder, which is refused if it
    is not empty unless `resume` or `overwrite` is given. `identity` is JSON data that names whatever else
    than the settings decides the weights; a run resumes only if both are as they were.

    device: where the loop will put the model.
    console: for messages to the user, on standard error; silent in all but the first process.
    is_main: whether this is the first process, the one that should print results.
    scratch: a folder that all processes see, kept for resuming and removed at the end.
    result: None, unless the run that was to be resumed had finished; `fit` then returns this at once.
    """

    def __init__(
        self,
        out: str | Path,
        settings: Settings,
        identity: Mapping[str, Any],
        *,
        resume: bool = False,
        overwrite: bool = False,
        title: str = "training",
    ) -> None:
        self.settings, self.folder = settings, Path(out).expanduser()
        self._workspace = Workspace(self.folder, {**identity, **settings.identity()})
        self._resume, self._overwrite, self._title = resume, overwrite, title
        self.scratch = self._workspace.state
        self.result: Result | None = None
        self._training = False

    def __enter__(self) -> "Run":
        self.team = team = Team(self.settings.device)
        self.device, self.is_main = team.device, team.rank == 0
        quiet = not (self.settings.progress and self.is_main)
        self.console = Console(stderr=True, quiet=quiet, highlight=False, markup=False, soft_wrap=True)
        try:
            if self.settings.fsdp and not team.launched:
                raise ValueError("--fsdp shards a model over processes: start the command with torchrun")
            recorded = team.once(lambda: self._workspace.claim(self._resume, self._overwrite))
        except BaseException:
            self.__exit__()
            raise
        if recorded is not None:
            self.console.print(f"the run in {self.folder} has already finished")
            self.result = Result(self.folder, **recorded)
        torch.manual_seed(self.settings.seed)
        return self

    def __exit__(self, *_: object) -> None:
        # A new run that fails before its first step leaves the folder as it found it.
        self._workspace.release(keep=self._training)
        self.team.leave()

    def fit(self, job: Job) -> Result:
        """Trains, from the latest checkpoint if there is one, and saves the model.

        After Ctrl-C or SIGTERM it writes a checkpoint and raises KeyboardInterrupt or SystemExit.
        """
        if self.result is None:
            try:
                self.result = self._fit(job)
            except torch.OutOfMemoryError as error:
                raise OSError("the GPU is out of memory; pass --resume with a higher --accumulate") from error
            except OSError as error:
                raise OSError(f"{error}; when that is mended, pass --resume to go on") from error
        return self.result

    def _fit(self, job: Job) -> Result:
        learner = Learner(job, self.settings, self.team)
        monitor = Monitor(self.folder, self._title, self.settings.steps, self.console)
        fitting = Fitting(learner, monitor, self.scratch)
        progress, parameters = fitting.progress, sum(x.numel() for x in job.model.parameters())
        backend = f"{' and '.join(sorted(set(describe(self.device).values())))} backend on {self.device}"
        facts = [f"{parameters:,} parameters", backend, str(learner.dtype).removeprefix("torch.")]
        facts += [f"{self.team.size} processes"] if self.team.size > 1 else []
        facts += [f"resuming after step {progress.step}"] if progress.step else []
        self.console.print(f"{self._title}: {', '.join(facts)}")

        self._training = True
        fitting.run()
        if fitting.stopped_by is not None:
            self.console.print(f"stopped after step {progress.step}; pass --resume to go on")
            raise (
                KeyboardInterrupt if fitting.stopped_by == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
            )

        model = learner.parallel.whole().eval()
        record: dict[str, Any] = {
            "parameters": parameters,
            "backend": backend,
            "tokens_per_second": progress.tokens / progress.seconds,
            "skipped_steps": progress.skipped,
            "before": progress.before,
            "after": progress.after,
        }

        def publish() -> None:
            with self._workspace.publishing(record) as stage:
                job.save(model, stage)

        self.team.once(publish)
        return Result(self.folder, **record)


def fingerprint(files: Iterable[str | Path]) -> str:
    """A digest of the files' contents, for a run's identity."""
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
            digest.update(b"%d" % file.tell())
    return digest.hexdigest()[:16]
