"""Tests, sanitizes, tunes and benchmarks fastlm on this machine's GPU, into one JSON file and one table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from benchmarks import machine, results
from benchmarks.gpu_worker import COLLECTED

ROOT = Path(__file__).parents[1]
Record = dict[str, Any]  # case, outcome, message; and if it ran to its end, seconds and findings
_OUTCOMES = ("passed", "failed", "skipped", "not run")
_LONGEST_LOG = 4000
# Most of the time of tests goes to compiling, which uses one core a process.
_WORKERS = min(len(os.sched_getaffinity(0)), 12)
_MEMCHECK = "compute-sanitizer --padding 64 --report-api-errors no --target-processes application-only"


class Part(NamedTuple):
    arguments: Sequence[str]  # of pytest
    seconds: float
    case_seconds: float
    workers: int = 1
    chosen: Sequence[str] = ()  # expressions of pytest's -k, which a case must all match
    sample: Sequence[str] = ()  # further ones for a rehearsal
    wrapper: Sequence[str] = ()
    environment: Mapping[str, str] = {}


_TESTED = ("kernels", "ops", "test_optim.py", "nn", "models", "inference", "training")
_BENCHMARKS = ["benchmarks/test_gpu.py", "--full"]
PARTS = {
    "tests": Part([f"tests/{name}" for name in _TESTED], 270, 150, _WORKERS, sample=["test_scale"]),
    "sanitizer": Part(
        ["tests/kernels", "--ignore-glob=*compiled*"],
        120,
        100,
        _WORKERS,
        chosen=["not graph"],  # a capture needs PyTorch's pool
        sample=["test_scale"],
        wrapper=[*_MEMCHECK.split(), "--error-exitcode", "86"],
        # Inside that pool, a stray access would land in another tensor and go unseen.
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ),
    "tuning": Part(["benchmarks/tuning.py"], 240, 90),
    # It fills the compilers' caches on many cores, for the benchmarks, which must run one at a time.
    "agreement": Part(
        [*_BENCHMARKS, "--benchmark-disable"], 90, 90, _WORKERS, ["lstm or attention"], sample=["masked"]
    ),
    "benchmarks": Part(_BENCHMARKS, 470, 200),
}


def _read_cases(folder: Path) -> list[Record]:
    """Every case, in the order of collection, after any files that could not be collected."""
    found = [json.loads(text) for path in folder.glob("*.json") if (text := path.read_text(encoding="utf-8"))]
    records = {record["case"]: record for record in found}
    listing = folder / COLLECTED
    names = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
    cases = [records.pop(name, {"case": name, "outcome": "not run", "message": ""}) for name in names]
    return [*records.values(), *cases]


def _work(part: Part, folder: Path, deadline: float) -> list[Record]:
    """Starts pytest again until every case is claimed. Returns the faults that belong to no case."""
    options = [f"--cases={folder}", f"--deadline={deadline}", f"--case-seconds={part.case_seconds}"]
    pytest = ["-m", "pytest", "-p", "benchmarks.gpu_worker", "-p", "no:cacheprovider", "-q", "--tb=short"]
    options += ["-k", " and ".join(f"({expression})" for expression in part.chosen)]
    command = [*part.wrapper, sys.executable, *pytest, *options, *part.arguments]
    # Tests skip without the real data, except under CI.
    environment = {**os.environ, "CI": "", "HF_HUB_OFFLINE": "1", **part.environment}
    if part.workers > 1:
        environment["OMP_NUM_THREADS"] = "1"
    faults = []
    while time.time() < deadline:
        before = len(list(folder.glob("*.json")))
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, errors="replace")
        except OSError as error:
            return [{"case": command[0], "outcome": "failed", "message": str(error)}]
        claimed, log = len(list(folder.glob("*.json"))), done.stdout + done.stderr
        # 0 and 1 are pytest's verdicts on the cases. A signal is put down to the case that it cut short.
        if done.returncode > 1 or not (folder / COLLECTED).exists():
            case = f"{Path(command[0]).name}, exit status {done.returncode}"
            message = log if len(log) < _LONGEST_LOG else f"{log[:_LONGEST_LOG]}\n...\n{log[-500:]}"
            faults.append({"case": case, "outcome": "failed", "message": message})
        if claimed == before or _all_claimed(folder):
            break
    return faults


def _all_claimed(folder: Path) -> bool:
    return all(case["outcome"] != "not run" for case in _read_cases(folder))


def run_part(part: Part) -> list[Record]:
    deadline = time.time() + part.seconds
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(part.workers) as pool:
        faults = list(pool.map(lambda _: _work(part, Path(name), deadline), range(part.workers)))
        distinct = {fault["case"]: fault for found in faults for fault in found}
        return [*distinct.values(), *_read_cases(Path(name))]


def _rehearsal(part: Part) -> Part:
    """Triton's interpreter stands in for the GPU. torch.compile and the sanitizer are left out."""
    arguments = [x for x in part.arguments if x != "--full"]
    arguments += ["--tiny"] if arguments[0].startswith("benchmarks") else []
    environment = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "FASTLM_BACKEND": "triton"}
    return part._replace(
        arguments=arguments,
        chosen=[*part.chosen, *part.sample],
        workers=1,
        wrapper=(),
        environment=environment,
    )


def summary(report: Mapping[str, Any]) -> str:
    """Markdown: each part's counts, the failures, what tuning changed, and the benchmarks' table."""
    lines, findings = [f"# {report['hardware']}", "", report["versions"], ""], []
    for name, cases in report["parts"].items():
        counts = Counter(case["outcome"] for case in cases)
        lines.append(f"- {name}: " + ", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES))
        lines += [f"  - failed: {case['case']}" for case in cases if case["outcome"] == "failed"]
        findings += [finding for case in cases for finding in case.get("findings", [])]
    lines += [f"- tuned: {x['tuned']}" for x in findings if "tuned" in x]
    if measured := [results.Result(**x["result"]) for x in findings if "result" in x]:
        lines += ["", results.table(row.cells() for row in results.summarise(measured))]
    return "\n".join(lines) + "\n"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="folder of gpu-report.json and .md")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at sizes that mean nothing")
    parser.add_argument("-k", action="append", default=[], metavar="EXPRESSION", help="as in pytest")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; --rehearse runs without one")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    path = options.out / f"gpu-{'rehearsal' if options.rehearse else 'report'}.json"
    report: dict[str, Any] = {
        "hardware": "A rehearsal on the CPU" if options.rehearse else machine.hardware(),
        "versions": f"{machine.VERSIONS}, triton {triton.__version__}",
    }
    earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    report["parts"] = earlier["parts"] if report.items() <= earlier.items() else {}
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = options.parts or list(PARTS)
    for name in chosen:
        part = _rehearsal(PARTS[name]) if options.rehearse else PARTS[name]
        part = part._replace(chosen=[*part.chosen, *options.k])
        print(f"Running {name}, for at most {part.seconds:.0f} s", flush=True)
        report["parts"][name] = run_part(part)
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        path.with_suffix(".md").write_text(summary(report), encoding="utf-8")
    print(f"\n{summary(report)}\nEvery case and message: {path}")
    return int(any(x["outcome"] in ("failed", "not run") for name in chosen for x in report["parts"][name]))


if __name__ == "__main__":
    sys.exit(main())
