"""`torch.nn.Dropout` without a stored mask."""

import torch
from torch import Tensor, nn

from fastlm.ops.backends import is_little_work
from fastlm.ops.checks import FLOATS
from fastlm.ops.dropout import dropout


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        dense = input.layout == torch.strided and not input.is_nested and input.dtype in FLOATS
        if self.inplace or not dense or input.dim() == 0 or is_little_work("dropout", input, input.numel()):
            return super().forward(input)
        return dropout(input, self.p)
