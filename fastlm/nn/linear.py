"""`torch.nn.Linear` on fastlm's matrix product."""

from torch import Tensor, nn

from fastlm.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor, *, add_bias: bool = True) -> Tensor:
        """With `add_bias=False` the bias is left for the caller's next fused op to add."""
        return linear(input, self.weight, self.bias if add_bias else None)
