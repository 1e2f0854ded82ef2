"""A linear layer for inference, with its weights in a quarter of the memory."""

import torch
from torch import Tensor, nn

from fastlm.ops.linear import int8_linear

_LEVELS = 127
_ROWS_AT_ONCE = 2048  # bounds the float copies made while rounding


class Int8Linear(nn.Module):
    """`linear(x, weight, bias)` with `weight` rounded to int8, on a scale for each row and each column.

    `samples`, (rows, features), are typical inputs. With them, columns that meet large inputs are rounded
    more finely, and the mean error is taken off the result.
    """

    levels: Tensor
    row_scales: Tensor
    column_scales: Tensor
    offset: Tensor
    biased_offset: Tensor
    bias: Tensor | None

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor | None = None, samples: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        centre, spread = weight.new_zeros(self.in_features).float(), weight.new_ones(self.in_features).float()
        if samples is not None:
            spread, centre = torch.std_mean(samples.float(), dim=0, correction=0)
        # The square root balances a column's own error against what its wider range costs the others.
        columns = (spread / spread.median().clamp(min=1e-20)).clamp(1, 1e3).rsqrt()
        parts = [_round(rows.float(), columns, centre) for rows in weight.split(_ROWS_AT_ONCE)]
        for name, pieces in zip(("levels", "row_scales", "offset"), zip(*parts, strict=True), strict=True):
            self.register_buffer(name, torch.cat(pieces))
        self.register_buffer("column_scales", columns)
        self.register_buffer("bias", None if bias is None else bias.detach().float())
        self.register_buffer("biased_offset", self.offset if self.bias is None else self.offset + self.bias)

    def forward(self, input: Tensor, *, add_bias: bool = True) -> Tensor:
        offset = self.biased_offset if add_bias else self.offset
        return int8_linear(input, self.levels, self.row_scales, self.column_scales, offset)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def _round(weight: Tensor, columns: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    balanced = weight / columns
    scales = balanced.abs().amax(1).clamp(min=1e-30) / _LEVELS
    levels = (balanced / scales[:, None]).round()
    lost = (weight - levels * scales[:, None] * columns) @ centre
    return levels.to(torch.int8).contiguous(), scales, lost
