"""The C++ launcher, against a stand-in for the driver's launch function."""

import contextlib
import ctypes
import re
from unittest import mock

import pytest
import torch

from fastlm.native import cuda_walk
from tests.kernels.offline import compile_launches
from tests.kernels.recurrent_cases import DEVICE, Case, run

pytest.importorskip("triton")

from fastlm.kernels import recurrent_stepped as stepped

STREAM = 0x7F00_0000_1234
_Pointer = ctypes.c_void_p
_Parameters = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
LaunchKernel = ctypes.CFUNCTYPE(ctypes.c_int, _Pointer, *[ctypes.c_uint] * 7, _Pointer, _Parameters, _Pointer)


def address(function):
    return ctypes.cast(function, _Pointer).value


def declared_count(kernel):
    return len(set(re.findall(rf"\.param .* ({kernel.name}_param_\d+)", kernel.asm["ptx"])))


def passed_by_triton(types, values):
    """What Triton's launcher makes of its arguments, short of its scratch pointers."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from passed_by_triton(kind, value)
        elif kind != "constexpr":
            yield value.data_ptr() if kind.startswith("*") else value


def compare_with_tritons_launches(cases):
    """Makes each walk twice on the same buffers: through Triton alone, and with the stand-in driver."""
    kernels, launches, direct, walks = {}, [], [], []
    compile_only, walk = stepped.step_kernel.run, stepped._run

    def through_triton(*args, grid, **options):
        kernel = compile_only(*args, grid=grid, **options)
        kernel.function = id(kernel)  # stands for the handle that loading it would give
        kernels[kernel.function] = kernel
        values = [*passed_by_triton(kernel.src.signature.values(), args)]
        values += [0] * (declared_count(kernel) - len(values))
        block = (32 * kernel.metadata.num_warps, 1, 1)
        launches.append((kernel.function, *grid, *block, kernel.metadata.shared, STREAM, values, None))
        return kernel

    @LaunchKernel
    def driver(function, *rest):
        *sizes, parameters, extra = rest
        direct.append(function)
        values = [parameters[i][0] for i in range(declared_count(kernels[function]))]
        launches.append((function, *sizes, values, extra))
        return 0

    def twice(plan, layer, phases, _):
        walk(plan, layer, phases, None)
        expected = launches.copy()
        launches.clear()
        walk(plan, layer, phases, address(driver))
        assert launches == expected
        assert len(expected) == (plan.steps + 1) * len(phases)
        assert len(direct) == plan.steps * len(phases)
        walks.append(plan)
        launches.clear()
        direct.clear()

    with (
        mock.patch.object(stepped.step_kernel, "run", through_triton),
        mock.patch.multiple(stepped, _run=twice, _stream=lambda device: STREAM),
    ):
        stepped._probe(torch.device("cpu"), None)
        for case in cases:
            run(case, dtype=torch.bfloat16, device="cpu")
    assert len(walks) == 1 + 2 * len(cases)

    # Arguments that are not what the kernel declares are left to Triton.
    probe, x = next(iter(kernels.values())), torch.zeros(1)
    assert cuda_walk.direct_launch(probe, (5, 3, (x, None, x, x, x)), 1, STREAM)
    for wrong in ((5, 3, (x, x, x)), (5, 3, (x,) * 5), (5, x, (3, x, x, x))):
        assert cuda_walk.direct_launch(probe, wrong, 1, STREAM) is None


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (80, 86, 100))]
)
def test_direct_launches_equal_tritons_at_any_batch_and_length(capability):
    case = Case(units=32, projection=16, extras=True)
    cases = [case._replace(lengths=lengths) for lengths in ((1,), (3, 2, 2, 0), (2,) + (1,) * 69_999)]
    kernels = compile_launches(compare_with_tritons_launches, [capability], cases)
    assert len(kernels) == 1 + 4  # the probe, and two phases each way


@pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter")
@pytest.mark.parametrize("fault", [None, "grid", "parameters", "error"])
def test_first_use_trusts_only_a_driver_that_does_as_triton_does(monkeypatch, fault):
    first, comparisons = [], []
    interpret = stepped.step_kernel.run

    def through_triton(*args, **options):
        first[:] = args[cuda_walk.STEP_PARAMETERS :]
        interpret(*args, **options)

    @LaunchKernel
    def driver(function, x, y, z, *rest):
        comparisons.append(function)
        step = [rest[-2][i][0] for i in range(cuda_walk.STEP_PARAMETERS)]
        if fault == "parameters":
            step[4] = 0
        interpret(*step, *first, grid=(x, 1 if fault == "grid" else y, z), warmup=False)
        return int(fault == "error")

    monkeypatch.setattr(stepped.step_kernel, "run", through_triton)
    monkeypatch.setattr(stepped, "_drivers", {})
    monkeypatch.setattr(stepped, "_stream", lambda device: STREAM)
    monkeypatch.setattr(cuda_walk, "driver_launch", lambda: address(driver))
    monkeypatch.setattr(cuda_walk, "direct_launch", lambda *args: (args[2], 1, STREAM, 32, 0, []))
    stepped._decline.cache_clear()
    device = torch.device("cpu")

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert stepped._trusted_driver(device) is None
    assert not comparisons
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.warns(UserWarning, match="differed from Triton's") if fault else contextlib.nullcontext():
        verdict = stepped._trusted_driver(device)
    assert verdict == (None if fault else address(driver))
    comparisons.clear()
    assert stepped._trusted_driver(device) == verdict
    assert not comparisons


@pytest.mark.skipif(DEVICE != "cuda" or torch.version.hip, reason="needs an NVIDIA GPU")
def test_the_real_driver_launches_all_but_the_first_step(monkeypatch):
    monkeypatch.delenv("FASTLM_PERSISTENT", raising=False)
    run(Case(), train=False)
    with mock.patch.object(stepped.step_kernel, "run", wraps=stepped.step_kernel.run) as through_triton:
        run(Case(), train=False)
    assert through_triton.call_count == 1


@pytest.mark.parametrize("sizes", [torch.tensor([2]), torch.tensor([2, 1]).int(), torch.ones(4).long()[::2]])
def test_a_bad_schedule_never_reaches_cpp(sizes):
    with pytest.raises(ValueError, match="2 contiguous int64 counts"):
        cuda_walk.walk(sizes, 2, 2, [False], False, 64, [1], None)
