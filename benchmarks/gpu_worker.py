"""A pytest plugin that lets many processes, at once or one after another, share out the same cases.

A process claims a case by creating its file in a common folder, so no case runs twice. One that crashes,
hangs or leaves CUDA unusable ends its process, and the next process carries on after it.
"""

import hashlib
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

import pytest

COLLECTED = "collected"
_LONGEST_MESSAGE = 4000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases", type=Path, help="the folder that the processes share")
    parser.addoption("--deadline", type=float, help="when to stop, in seconds since the epoch")
    parser.addoption("--case-seconds", type=float, help="how long one case may take")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Worker(config.option))


def _cuda_is_usable() -> bool:
    """After an illegal access or a trap, every later CUDA call of the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # for the other processes
    except RuntimeError:
        return False
    return True


class Worker:
    def __init__(self, options: Any) -> None:
        self.options = options
        self.reports: list[pytest.TestReport] = []
        self._end_within(options.deadline - time.time())

    def _end_within(self, seconds: float) -> None:
        """The signal's default action ends the process even while it waits in a driver call."""
        signal.setitimer(signal.ITIMER_REAL, max(min(seconds, self.options.deadline - time.time()), 1e-3))

    def _write(self, case: str, mode: str, outcome: str, message: str, **fields: Any) -> None:
        path = self.options.cases / f"{hashlib.sha256(case.encode()).hexdigest()}.json"
        record = {"case": case, "outcome": outcome, "message": message[-_LONGEST_MESSAGE:], **fields}
        with path.open(mode, encoding="utf-8") as file:
            file.write(json.dumps(record))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, "w", "failed", report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not (listing := self.options.cases / COLLECTED).exists():
            listing.write_text("".join(f"{item.nodeid}\n" for item in session.items), encoding="utf-8")
        for item in session.items:
            try:
                self._write(item.nodeid, "x", "failed", "its process crashed or ran out of time")
            except FileExistsError:
                continue
            self._run(item)
            if not _cuda_is_usable():
                break
        return True

    def _run(self, item: pytest.Item) -> None:
        self.reports.clear()
        self._end_within(self.options.case_seconds)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        worst = max(self.reports, key=lambda report: (report.failed, report.skipped))
        seconds = sum(report.duration for report in self.reports)
        findings = [{name: value} for name, value in item.user_properties]
        self._write(item.nodeid, "w", worst.outcome, worst.longreprtext, seconds=seconds, findings=findings)
