"""Kills a run with SIGKILL at each of its file operations in turn, resumes it, and prints their number."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

from fastlm.training.monitor import Monitor
from tests.training.toy import fit, metrics, same_weights

OPERATIONS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")


def is_killed(out, moment):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    seen = count()
    sys.addaudithook(lambda event, _: event in OPERATIONS and next(seen) == moment and signal.raise_signal(9))
    fit(out, save_every=2)
    os._exit(0)


if __name__ == "__main__":
    home, Monitor.draw = Path(sys.argv[1]), lambda _: None
    fit(home / "unbroken", save_every=2)
    for moment in count():
        out = home / str(moment)
        if not is_killed(out, moment):
            break
        fit(out, resume=True)
        assert same_weights(out, home / "unbroken"), moment
        assert metrics(out, "loss") == metrics(home / "unbroken", "loss"), moment
        assert sorted(os.listdir(out)) == sorted(os.listdir(home / "unbroken")), moment
    print(moment)
