import pytest
import torch
import torch.nn.functional as F

from fastlm.nn.int8 import Int8Linear


def rounded_weight(layer):
    return layer.levels.double() * layer.row_scales[:, None] * layer.column_scales


@pytest.mark.parametrize("rows", [0, 1, 4, 5, 37, 300])
@pytest.mark.parametrize(("features", "outputs"), [(1, 1), (75, 203), (2500, 50)])
def test_multiplies_by_the_rounded_weight(target, rows, features, outputs):
    weight, bias, x = torch.randn(outputs, features), torch.randn(outputs), torch.randn(rows, features)
    layer = Int8Linear(weight, bias)
    assert (rounded_weight(layer) - weight).abs().max() <= weight.abs().max() / 254 * 1.001
    exact = F.linear(x.double(), rounded_weight(layer), bias.double())
    found = layer.to(target.device)(x.to(target.device)).cpu()
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=5e-4 * features**0.5)


@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_rows(target, rows):
    layer = Int8Linear(torch.ones(3, 5000)).to(target.device)
    for value in (0.0, -1.0, 1e20, torch.nan):
        x = torch.full((rows, 5000), value, device=target.device)
        torch.testing.assert_close(layer(x), 5000 * x[:, :3], rtol=1e-4, atol=0, equal_nan=True)


def test_samples_protect_against_outlying_features():
    weight, x = torch.randn(300, 200), torch.randn(400, 200)
    x[:, 3], x[:, 7] = 50 * x[:, 3], x[:, 7] + 200
    plain, informed = ((Int8Linear(weight, None, s)(x) - x @ weight.T).std() for s in (None, x[:100]))
    assert informed < plain / 3
