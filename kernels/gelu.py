"""Bias and GELU."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import launch
from fastlm.kernels.tiles import (
    group_of_program,
    load_tile,
    load_vector,
    store_tile,
    sum_rows,
    summing_grid,
    tile_of_program,
    tiling,
)

_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(u)) / 2 is sigmoid(2 * u), and 2 * u is x * (_LINEAR + _CUBIC * x * x).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _gate(x: tl.tensor, TANH: tl.constexpr) -> tl.tuple:
    """The factor that GELU puts on `x`, and its derivative."""
    if TANH:
        tail = tl.exp(-tl.abs(x * (_LINEAR + _CUBIC * x * x)))
        larger = 1 / (1 + tail)
        gate = tl.where(x >= 0, larger, tail * larger)
        slope = tail * larger * larger * (_LINEAR + 3 * _CUBIC * x * x)
    else:
        gate = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)
        slope = tl.exp(-0.5 * x * x) * _PEAK_DENSITY
    return gate, slope


@triton.jit(do_not_specialize=["height"])
def _gelu_forward(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, first = tile_of_program(width, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    values = load_tile(x, rows, columns, height, width)
    if bias is not None:
        values += load_vector(bias, columns, width)
    gate, _ = _gate(values, TANH)
    store_tile(out, rows, columns, height, width, values * gate)


@triton.jit(do_not_specialize=["height", "groups"])
def _gelu_backward(
    grad: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad_x: tl.tensor,
    parts: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, first = group_of_program(width, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    if bias is not None:
        shift = load_vector(bias, columns, width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(height - group * ROWS, groups * ROWS)):
        rows = (group + turn * groups) * ROWS + tl.arange(0, ROWS)
        values = load_tile(x, rows, columns, height, width)
        if bias is not None:
            values += shift
        gate, slope = _gate(values, TANH)
        result = load_tile(grad, rows, columns, height, width) * (gate + values * slope)
        store_tile(grad_x, rows, columns, height, width, result)
        total += result
    if bias is not None:
        tl.store(parts + group * width + columns, tl.sum(total, 0), columns < width)


def forward(x: Tensor, bias: Tensor | None, out: Tensor, tanh: bool) -> None:
    grid, tile = tiling(x)
    launch(_gelu_forward, grid, x, bias, out, *x.shape, TANH=tanh, **tile)


def backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, grad_x: Tensor, grad_bias: Tensor, tanh: bool
) -> None:
    _, tile = tiling(x)
    grid, groups = summing_grid(x, tile)
    parts = None if bias is None else x.new_empty(groups, x.shape[1], dtype=torch.float32)
    launch(_gelu_backward, grid, grad, x, bias, grad_x, parts, groups, *x.shape, TANH=tanh, **tile)
    if parts is not None:
        sum_rows(parts, grad_bias)
