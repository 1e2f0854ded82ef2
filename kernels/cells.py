"""The arithmetic of each recurrent cell, on tiles of (rows, units).

A cell is two functions, and a branch in each of `cell_forward` and `cell_backward`:

    forward(from_input, from_state, carry) -> h, carry, gates, kept
    backward(gates, kept, grad_h, grad_carry) -> grad_input, grad_state, grad_carry

`carry` is the state that the cell reads unit by unit: c if it has one, else h. The parts from the input and
the state, their gradients and `gates` are tuples of one tile a gate; `kept` has CellKind.kept tiles.
Gates are saved before their activation, because rounding a saturated gate to 16 bits would lose its slope.
"""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # 1 - decay cancels near zero. Five terms of Lambert's continued fraction are exact in float32 there.
    near = tl.abs(x) < 0.625
    small = tl.where(near, x, 0.0)
    square = small * small
    decay = tl.exp(-2 * tl.abs(x))
    above = tl.where(near, -small * square * (315 + 14 * square), tl.where(x < 0, decay - 1, 1 - decay))
    return small + above / tl.where(near, 945 + square * (420 + 15 * square), 1 + decay)


@triton.jit
def clip(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Unlike tl.clamp, passes NaN on."""
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
    return x


@triton.jit
def _lstm(gates: tl.tuple, entering: tl.tensor) -> tl.tuple:
    i, f, g, o = _sigmoid(gates[0]), _sigmoid(gates[1]), _tanh(gates[2]), _sigmoid(gates[3])
    return i, f, g, o, f * entering + i * g


@triton.jit
def _lstm_forward(x: tl.tuple, r: tl.tuple, entering: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    gates = (x[0] + r[0], x[1] + r[1], x[2] + r[2], x[3] + r[3])
    _i, _f, _g, o, c = _lstm(gates, entering)
    c = clip(c, LIMIT)
    return o * _tanh(c), c, gates, (entering,)


@triton.jit
def _lstm_backward(
    gates: tl.tuple, kept: tl.tuple, grad_h: tl.tensor, grad_c: tl.tensor, LIMIT: tl.constexpr
) -> tl.tuple:
    i, f, g, o, c = _lstm(gates, kept[0])
    squashed = _tanh(clip(c, LIMIT))
    grad_c += grad_h * o * (1 - squashed * squashed)
    if LIMIT is not None:
        grad_c = tl.where(tl.abs(c) <= LIMIT, grad_c, 0.0)
    grads = (
        grad_c * g * i * (1 - i),
        grad_c * kept[0] * f * (1 - f),
        grad_c * i * (1 - g * g),
        grad_h * squashed * o * (1 - o),
    )
    return grads, grads, grad_c * f


@triton.jit
def _gru_forward(x: tl.tuple, r: tl.tuple, entering: tl.tensor) -> tl.tuple:
    reset = x[0] + r[0]
    gates = (reset, x[1] + r[1], x[2] + _sigmoid(reset) * r[2])
    z = _sigmoid(gates[1])
    h = (1 - z) * _tanh(gates[2]) + z * entering
    return h, h, gates, (entering, r[2])


@triton.jit
def _gru_backward(gates: tl.tuple, kept: tl.tuple, grad_h: tl.tensor) -> tl.tuple:
    r, z, n = _sigmoid(gates[0]), _sigmoid(gates[1]), _tanh(gates[2])
    grad_n = grad_h * (1 - z) * (1 - n * n)
    grad_r = grad_n * kept[1] * r * (1 - r)
    grad_z = grad_h * (kept[0] - n) * z * (1 - z)
    return (grad_r, grad_z, grad_n), (grad_r, grad_z, grad_n * r), grad_h * z


@triton.jit
def _plain_forward(x: tl.tuple, r: tl.tuple, S: tl.constexpr) -> tl.tuple:
    gate = x[0] + r[0]
    if S.kind == "tanh":
        h = _tanh(gate)
    elif S.kind == "sigmoid":
        h = _sigmoid(gate)
    else:
        tl.static_assert(S.kind == "relu")
        h = tl.where(gate < 0, 0.0, gate)
    return h, h, (gate,), ()


@triton.jit
def _plain_backward(gates: tl.tuple, grad_h: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.kind == "tanh":
        h = _tanh(gates[0])
        grad = grad_h * (1 - h * h)
    elif S.kind == "sigmoid":
        h = _sigmoid(gates[0])
        grad = grad_h * h * (1 - h)
    else:
        grad = tl.where(gates[0] <= 0, 0.0, grad_h)
    return (grad,), (grad,), tl.full(grad.shape, 0, tl.float32)


@triton.jit
def cell_forward(from_input: tl.tuple, from_state: tl.tuple, carry: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.kind == "lstm":
        results = _lstm_forward(from_input, from_state, carry, S.cell_clip)
    elif S.kind == "gru":
        results = _gru_forward(from_input, from_state, carry)
    else:
        results = _plain_forward(from_input, from_state, S)
    return results


@triton.jit
def cell_backward(
    gates: tl.tuple, kept: tl.tuple, grad_h: tl.tensor, grad_carry: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    if S.kind == "lstm":
        results = _lstm_backward(gates, kept, grad_h, grad_carry, S.cell_clip)
    elif S.kind == "gru":
        results = _gru_backward(gates, kept, grad_h)
    else:
        results = _plain_backward(gates, grad_h, S)
    return results
