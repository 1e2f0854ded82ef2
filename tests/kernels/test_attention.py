"""Each way through the attention kernels, at lengths that reach it."""

import pytest
import torch

import fastlm
from fastlm.kernels import attention, launch
from fastlm.kernels.attention_settings import Settings, Tile
from tests.kernels.agreement import DEVICE, assert_agrees, randn

THREE_STEPS = ["attend", "query_gradients", "key_gradients"]


@pytest.fixture
def launched(monkeypatch):
    names = []

    def record(kernel, *args, **options):
        names.append(kernel.__name__)
        launch.launch(kernel, *args, **options)

    monkeypatch.setattr(attention, "launch", record)
    return names


def mask_of(keys, *rows):
    """One row of a key mask for each list of real (begin, end) runs."""
    mask = torch.zeros(len(rows), keys, dtype=torch.bool, device=DEVICE)
    for row, runs in zip(mask, rows, strict=True):
        for begin, end in runs:
            row[begin:end] = True
    return mask


def check(queries, keys, dtype=torch.float16, dim=8, value_dim=8, heads=1, key_mask=None, **options):
    batch = 1 if key_mask is None else len(key_mask)
    q, k, v = (randn(batch, heads, *x, dtype=dtype) for x in [(queries, dim), (keys, dim), (keys, value_dim)])
    if key_mask is not None:
        k, v = (x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in (k, v))
    assert_agrees(lambda *x: fastlm.attention(*x, key_mask=key_mask, **options), q, k, v)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (70, 260), (260, 70)])
def test_inner_and_boundary_tiles(queries, keys, causal, launched):
    check(queries, keys, causal=causal, dropout=0.3)
    assert launched == THREE_STEPS


@pytest.mark.parametrize("causal", [False, True])
def test_masks_at_the_edges_with_holes_and_everywhere(causal):
    mask = mask_of(100, [(37, 100)], [(0, 33)], [(0, 3), (70, 100)], [])
    check(40, 100, torch.float32, key_mask=mask, causal=causal)


@pytest.mark.parametrize("scale", [-0.5, 0, 3])
def test_any_scale(scale):
    check(33, 70, torch.float32, causal=True, scale=scale)


@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (60, 30), (5, 64), (3, 0), (0, 3)])
def test_short_sequences_take_one_backward_kernel(queries, keys, launched):
    check(queries, keys, heads=2, key_mask=mask_of(keys, [(3, 50)]), causal=True, dropout=0.3)
    assert launched == ["attend", "key_gradients"]


@pytest.mark.parametrize("lengths", [[3, 0, 70], [135, 0, 1]])
def test_packed_sequences(lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    inputs = randn(3, sum(lengths), 2, 8, dtype=torch.float16)
    assert_agrees(lambda x: fastlm.packed_attention(*x, offsets, causal=True, dropout=0.3), inputs)


@pytest.mark.parametrize(("dim", "value_dim"), [(26, 80), (192, 1)])
def test_wide_heads(dim, value_dim):
    check(40, 40, dim=dim, value_dim=value_dim, causal=True, dropout=0.3)


@pytest.mark.parametrize(
    ("queries", "heads", "runs"), [(1, 2, [[(0, 520)]]), (3, 1, [[(400, 520)], [(0, 9), (500, 520)], []])]
)
def test_decoding_splits_long_keys(queries, heads, runs, launched):
    check(queries, 520, heads=heads, key_mask=mask_of(520, *runs), causal=True, dropout=0.3)
    assert launched[:2] == ["attend", "merge_splits"]


@pytest.mark.skipif(DEVICE == "cuda", reason="counts the interpreter's products")
def test_wholly_masked_tiles_are_skipped(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    products = []
    monkeypatch.setattr(attention, "settings_for", lambda *_: Settings(*[Tile(32, 32, 4, 2)] * 3))
    dot = interpreter_builder.create_dot
    monkeypatch.setattr(interpreter_builder, "create_dot", lambda *x: products.append(1) or dot(*x))
    check(128, 128, torch.float32, key_mask=mask_of(128, [(32, 96)]), causal=True)
    # Of 4 x 4 tiles, 3 + 2 are visible. Each takes 2 products forward, 3 for q and 4 for k and v.
    assert len(products) == 5 * 9
