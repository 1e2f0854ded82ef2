import math

import pytest
import torch
import torch.nn.functional as F

import fastlm
from fastlm.ops import cross_entropy
from tests.accuracy import assert_accurate, each_dtype, randn, results_of


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_accuracy_over_several_chunks(target, dtype, reduction, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_LOGITS", {"cpu": 1, "triton": 1})
    monkeypatch.setattr(cross_entropy, "_MIN_CHUNK_ROWS", 7)
    hidden, weight, bias = randn(target, dtype, (3, 7, 24), (1003, 24), 1003)
    labels = torch.randint(1003, (3, 7), device=target.device)
    labels[1, 2:5] = -100

    def peer(*inputs):
        return F.cross_entropy(F.linear(*inputs).float().mT, labels, reduction=reduction)

    def ours(hidden, weight, bias):
        return fastlm.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction=reduction)

    assert_accurate(ours, [hidden, weight / 4, bias], None if dtype == torch.float64 else peer)


def test_every_label_ignored(target):
    labels = torch.full((4,), -100)
    inputs = randn(target, torch.float32, (4, 8), (11, 8))
    for result in results_of(lambda *x: fastlm.linear_cross_entropy(*x, labels), inputs):
        assert not result.any()


def test_tail_of_the_last_tile_adds_nothing(target):
    hidden, weight = (
        torch.ones(2, 1, device=target.device),
        torch.full((50257, 1), -20.0, device=target.device),
    )
    loss = fastlm.linear_cross_entropy(hidden, weight, torch.tensor([0, 50256]))
    assert loss.item() == pytest.approx(math.log(50257), abs=2e-6)


def test_unlabelled_rows_are_never_read(target):
    hidden, weight = randn(target, torch.float32, (3, 8), (11, 8))
    hidden[1] = torch.nan
    for result in results_of(
        lambda *x: fastlm.linear_cross_entropy(*x, torch.tensor([1, -100, 2])), [hidden, weight]
    ):
        assert result.isfinite().all()


def test_summed_micro_batches_weigh_every_token_the_same(target):
    labels = torch.tensor([[3, -100, -100], [1, 2, 5]])

    def accumulated(hidden, weight):
        return (
            sum(
                fastlm.linear_cross_entropy(x, weight, y, reduction="sum")
                for x, y in zip(hidden, labels, strict=True)
            )
            / 4
        )

    inputs = randn(target, torch.float32, (2, 3, 8), (11, 8))
    whole = results_of(lambda *x: fastlm.linear_cross_entropy(*x, labels), inputs)
    torch.testing.assert_close(results_of(accumulated, inputs), whole)


@pytest.mark.parametrize("label", [11, -1])
def test_label_outside_the_vocabulary(backend, label):
    hidden, weight = torch.zeros(1, 4, device=backend), torch.zeros(11, 4, device=backend)
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of 11"):
        fastlm.linear_cross_entropy(hidden, weight, torch.tensor([label]))


def test_a_float16_bias_gradient_over_many_rows():
    bias = torch.tensor([20.0, 0.0], requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        labels = torch.ones(70_000, dtype=torch.int64)
        loss = fastlm.linear_cross_entropy(torch.zeros(70_000, 1), torch.ones(2, 1), labels, bias=bias)
    torch.testing.assert_close(torch.autograd.grad(loss, bias)[0], torch.tensor([1.0, -1.0]))


@pytest.mark.usual_thresholds
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labels", [[0, 4, 2], [3, -100, 1], [1, 1, 1], [-100] * 3, []])
@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_small_calls_give_what_the_kernels_give(labels, reduction, ignore_index):
    labels = torch.tensor([[ignore_index if x < 0 else x for x in labels]], dtype=torch.int64)
    inputs = [torch.randn(*labels.shape, 4), torch.randn(5, 4), torch.randn(5)]

    def loss(hidden, weight, bias):
        options = {"bias": bias, "ignore_index": ignore_index, "reduction": reduction}
        return fastlm.linear_cross_entropy(hidden, weight, labels, **options)

    found = results_of(loss, inputs)
    with fastlm.backend("cpu"):
        torch.testing.assert_close(found, results_of(loss, inputs))


@pytest.mark.usual_thresholds
@pytest.mark.parametrize("label", [-1, 5])
def test_small_calls_name_a_label_outside_the_vocabulary(label):
    with pytest.raises(ValueError, match="vocabulary of 5"):
        fastlm.linear_cross_entropy(torch.ones(1, 4), torch.ones(5, 4), torch.tensor([label]))
