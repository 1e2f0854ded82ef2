"""Compiles what real launchers would launch, for a GPU that need not be present.

`compile_launches(function, [80, 90], *args)` calls a module-level `function(*args)` once for each
architecture, in a process without the interpreter. The function calls ops or launchers on CPU tensors.
Triton specialises and compiles each launch as it would on that chip, and runs nothing.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from fastlm.kernels import launch
from fastlm.ops import backends

ROOT = Path(__file__).resolve().parents[2]


class Compiled(NamedTuple):
    name: str
    capability: int
    signature: dict  # parameter -> Triton's type
    settings: dict  # the launch's keyword arguments
    shared_bytes: int
    registers: int
    loop_spills: int  # local-memory instructions in innermost loops, or anywhere if there is no loop
    ptx: str

    def __repr__(self):
        return (
            f"{self.name} sm_{self.capability} {next(iter(self.signature.values()))} {self.settings}: "
            f"{self.shared_bytes} B shared, {self.registers} registers, {self.loop_spills} spills"
        )

    @property
    def fits(self):
        return self.shared_bytes <= launch.CHIPS[self.capability].shared_bytes

    @property
    def uses_tensor_cores(self):
        """Whether products use the chip's best instruction."""
        return {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(self.capability, "mma.sync") in self.ptx

    @property
    def has_wide_loads(self):
        """Whether it reads 16 bytes at a time."""
        return bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64|v8\.b32)|cp\.async\.cg", self.ptx))


def compile_launches(function, capabilities, *args):
    """The distinct kernels that `function(*args)` launches on each architecture, as a list of `Compiled`."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((function, capabilities, args)))
        command = [sys.executable, "-c", f"import {__name__} as x; x._serve({str(exchange)!r})"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(exchange.read_bytes())


class _AbsentDriver:
    """Triton keeps a cache and a target for each device, so each architecture is a device of its own."""

    def get_current_device(self):
        return launch.stand_in.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", launch.stand_in.capability, 32)


def _dump(cubin, option):
    from triton import knobs

    tool = Path(knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = {**os.environ, "NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, file.name], text=True, env=environment)


def loop_spills(sass):
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);", sass)]
    end = max(at for at, text in lines if "EXIT" in text)  # slow paths and waits lie beyond it
    jumps = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"BRA\b.*0x([0-9a-f]+)", text))]
    # A loop of a few instructions only waits for a barrier.
    loops = [(start, stop) for start, stop in jumps if start + 256 < stop < end] or [(0, end)]
    innermost = [x for x in loops if not any(x != y and x[0] <= y[0] and y[1] <= x[1] for y in loops)]
    spills = [at for at, text in lines if re.search(r"\b(LDL|STL)\b", text)]
    return sum(any(start <= at <= stop for start, stop in innermost) for at in spills)


def registers_and_spills(kernel):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(kernel.asm["cubin"], "-res-usage")))
    return int(usage["REG"]), loop_spills(_dump(kernel.asm["cubin"], "-sass")) if int(usage["STACK"]) else 0


def _describe(kernel, settings):
    return Compiled(
        kernel.name,
        launch.stand_in.capability,
        dict(kernel.src.signature),
        {name: x for name, x in settings.items() if isinstance(x, int | float | str)},
        kernel.metadata.shared,
        *registers_and_spills(kernel),
        kernel.asm["ptx"],
    )


def _serve(path):
    from triton.runtime import JITFunction, driver

    found = {}
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **settings):
        kernel = run(self, *args, grid=grid, warmup=True, **settings)
        if kernel.hash not in found:
            found[kernel.hash] = _describe(kernel, settings)
        return kernel

    JITFunction.run = compile_only
    driver.set_active(_AbsentDriver())
    function, capabilities, args = pickle.loads(Path(path).read_bytes())
    backends._obstacle = lambda *args: None  # Triton takes these CPU tensors, since it runs nothing
    for capability in capabilities:
        launch.stand_in = launch.CHIPS[capability]
        with backends.backend("triton"):
            function(*args)
    Path(path).write_bytes(pickle.dumps(list(found.values())))
