"""What the recurrent kernels compile to, for GPUs that need not be present."""

import os

import pytest
import torch

from fastlm.kernels import launch
from tests.kernels.offline import compile_launches
from tests.kernels.recurrent_cases import Case, run

pytest.importorskip("triton")

from fastlm.kernels import recurrent
from fastlm.kernels.recurrent_settings import Phase, persistent_settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "ieee": torch.float32}
EVERYTHING = Case(units=512, projection=256, norm=True, extras=True)


def launch_all(persistent, layers):
    os.environ["FASTLM_PERSISTENT"] = str(int(persistent))
    for case, numbers, train in layers:
        torch.backends.cuda.matmul.fp32_precision = "ieee" if numbers == "ieee" else "tf32"
        run(case, dtype=DTYPES[numbers], device="cpu", train=train)


def assert_good(kernels, name):
    assert {kernel.name for kernel in kernels} == {name}
    assert [kernel for kernel in kernels if not kernel.fits or kernel.loop_spills] == []


def count_on_tensor_cores(kernels):
    return sum(kernel.uses_tensor_cores for kernel in kernels)


def assert_waits_are_ordered_and_bounded(kernels):
    for kernel in kernels:
        assert kernel.settings["launch_cooperative_grid"]
        assert kernel.settings["num_stages"] == 1
        for needed in ("atom.global.gpu.acq_rel.add", "ld.global.gpu.acquire", "trap;"):
            assert needed in kernel.ptx
        assert "ld.global.nc" not in kernel.ptx  # such loads may miss another program's writes


def test_every_stepped_phase_compiles():
    kernels = compile_launches(launch_all, [80, 90], False, [(EVERYTHING, "bf16", True)])
    assert_good(kernels, "step_kernel")
    assert (len(kernels), count_on_tensor_cores(kernels)) == (2 * 6, 2 * 4)  # the norm has no product
    assert all(kernel.has_wide_loads for kernel in kernels)


def test_persistent_compiles_once_for_any_batch_and_length():
    layers = [(Case(units=256, lengths=x), "bf16", True) for x in ((1,), (3, 2, 2, 0), (16,) * 80)]
    kernels = compile_launches(launch_all, [80, 90], True, layers)
    assert_good(kernels, "persistent_kernel")
    assert len(kernels) == count_on_tensor_cores(kernels) == 2 * 2
    assert all(kernel.has_wide_loads for kernel in kernels)
    assert_waits_are_ordered_and_bounded(kernels)


# A product at least one slice deep takes the table's settings whole; shallower ones take less of everything.
STEPPED_SWEEP = [
    # the layer, its numbers, whether it trains; then how many of its kernels multiply on tensor cores
    (Case(units=1024), "bf16", True, 2),
    (Case(units=1024), "fp16", False, 1),
    (EVERYTHING, "bf16", True, 4),
    (EVERYTHING._replace(norm=False), "tf32", True, 4),
    (EVERYTHING._replace(norm=False), "ieee", True, 0),
    (Case("gru", units=650, extras=True), "fp16", True, 2),
    (Case("tanh", units=512), "bf16", True, 2),
    (Case("relu", units=3, reverse=(False,)), "tf32", True, 2),
    (Case("sigmoid", units=40, reverse=(False,)), "fp16", True, 2),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", launch.CHIPS)
def test_stepped_sweep(capability):
    kernels = compile_launches(launch_all, [capability], False, [x[:3] for x in STEPPED_SWEEP])
    assert_good(kernels, "step_kernel")
    assert count_on_tensor_cores(kernels) == sum(x[3] for x in STEPPED_SWEEP)


def largest_lstm(chip, itemsize):
    """The one that comes closest to the chip's shared memory."""
    shape = recurrent.Shape._make([None] * len(recurrent.Shape._fields))._replace(
        tile_rows=recurrent.TILE_ROWS, tile_columns=recurrent.TILE_COLUMNS
    )
    sizes = range(0, (chip.processors + 1) * shape.tile_columns, shape.tile_columns)
    units = max(x for x in sizes if persistent_settings(shape, [Phase(None, x, x, 4)], itemsize, chip))
    return Case(units=units, reverse=(False,))


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", launch.CHIPS)
def test_persistent_sweep(capability):
    chip = launch.CHIPS[capability]
    layers = [
        (largest_lstm(chip, 2), "bf16", True),
        (largest_lstm(chip, 4), "tf32", True),
        (Case(units=256, projection=128, norm=True, extras=True), "bf16", True),
        (Case("gru", units=250, extras=True), "fp16", True),
        (Case("tanh", units=20), "fp16", False),
    ]
    kernels = compile_launches(launch_all, [capability], True, layers)
    assert_good(kernels, "persistent_kernel")
    assert len(kernels) == count_on_tensor_cores(kernels) == sum(1 + train for *_, train in layers)
    assert_waits_are_ordered_and_bounded(kernels)
