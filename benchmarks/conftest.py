"""The options of `pytest benchmarks`, the `bench` fixture and the final table."""

from collections.abc import Iterator

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks import machine, results
from benchmarks.harness import FULL, QUICK, TINY, Bench, Effort, label
from fastlm.ops.backends import describe

_RESULTS = pytest.StashKey[list[results.Result]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fastlm")
    group.addoption("--full", action="store_true", help="run every shape, and the compiled peers")
    group.addoption(
        "--tiny",
        action="store_true",
        help="rehearse every case at a size that means nothing; --full adds compiling",
    )
    group.addoption("--record", action="store_true", help="merge the results into benchmarks/results")


def _effort(config: pytest.Config) -> Effort:
    return TINY if config.option.tiny else FULL if config.option.full else QUICK


def pytest_configure(config: pytest.Config) -> None:
    if config.option.record and (config.option.tiny or "reference" in describe(machine.DEVICE).values()):
        raise pytest.UsageError("--record takes neither --tiny nor a run on the reference backend")
    config.stash[_RESULTS] = []
    # pytest-benchmark's own table lacks the peers; it is of use only beside an earlier run.
    config.option.benchmark_quiet = not config.option.benchmark_compare
    config.option.reportchars += "s"
    torch.backends.cudnn.allow_tf32 = False  # cuDNN's float32 must be float32, like everyone else's


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("shapes"):
        effort = _effort(metafunc.config)
        names = ("quick", "full") if effort is FULL else (effort.name,)
        metafunc.parametrize("shape", [x for name in names for x in marker.kwargs.get(name, ())], ids=label)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A benchmark without a shape at this effort is not a skipped one."""
    items[:] = [
        x for x in items if not any("empty parameter" in str(mark) for mark in x.iter_markers("skip"))
    ]


@pytest.fixture
def bench(
    request: pytest.FixtureRequest, benchmark: BenchmarkFixture, capsys: pytest.CaptureFixture[str]
) -> Iterator[Bench]:
    def publish(result: results.Result) -> None:
        request.config.stash[_RESULTS].append(result)
        benchmark.extra_info[f"{result.work}, against {result.peer}"] = result.ratio
        with capsys.disabled():
            print(f"\n  {result}", end=" ", flush=True)

    torch.manual_seed(0)
    config, shape = request.config, label(request.getfixturevalue("shape"))
    yield Bench(benchmark, _effort(config), config.option.full, shape, publish)
    benchmark.skipped = True  # or pytest-benchmark warns that a memory case timed nothing


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if not (measured := config.stash[_RESULTS]):
        return
    hardware, write = machine.hardware(), terminalreporter.write_line
    terminalreporter.section(hardware)
    backends = ", ".join(sorted(set(describe(machine.DEVICE).values())))
    rate = machine.matrix_rate(torch.float32, _effort(config).largest_product)
    write(f"{machine.VERSIONS}; backend: {backends}; float32 matrix rate: {rate / 1e9:.0f} GFLOP/s")
    write(
        "Ratio is the peer's figure over fastlm's: the median of rounds, then the geometric mean of shapes.\n"
    )
    write(results.table(row.cells() for row in results.summarise(measured)))
    if config.option.record:
        path = results.record(hardware, measured)
        write(
            f"\nRecorded in benchmarks/results/{path.name}; `python -m benchmarks.publish` updates the docs."
        )
