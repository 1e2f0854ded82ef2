"""One LSTM step."""

from torch import Tensor, nn

from fastlm.ops.checks import check_float
from fastlm.ops.plain_layer import plain_state, try_plain_layer
from fastlm.ops.recurrent import recurrent
from fastlm.ops.schedule import Schedule
from fastlm.spec import Cell, Weights


class LSTMCell(nn.LSTMCell):
    """torch.nn.LSTMCell, as a sequence of one step whose weights are read in place."""

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        parameters = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        check_float("input", input)
        if input.dim() == 2 and (plain := plain_state(hx, True, (input.shape[0], self.hidden_size))):
            results = try_plain_layer("lstm", input.contiguous(), *plain, parameters)
            if results is not None:
                return results[1], results[2]
        if input.dim() > 2:
            raise ValueError(f"the input must have 1 or 2 axes, not shape {tuple(input.shape)}")
        if input.dim() == 1:
            h, c = self.forward(input[None], None if hx is None else (hx[0][None], hx[1][None]))
            return h[0], c[0]
        weights = Weights(*parameters)
        state = None if hx is None else tuple(x.unsqueeze(0) for x in hx)
        _, (h, c) = recurrent(
            input.unsqueeze(1), state, [weights], Cell("lstm"), Schedule(1, input.shape[0]), [False]
        )
        return h.squeeze(0), c.squeeze(0)
