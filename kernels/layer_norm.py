"""Residual, dropout and layer normalisation.

A tile holds whole rows where it can. Wider rows have their statistics gathered first, a piece at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.dropout import drop, dropout_argument
from fastlm.kernels.launch import ceil_div, launch, power_of_two
from fastlm.kernels.tiles import group_of_program, load_tile, load_vector, store_tile, sum_rows, summing_grid

_WIDEST_TILE = 4096
_SMALLEST_TILE = 1024
_VALUES_A_WARP = 256


@triton.jit
def _row_mean(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1)[:, None] / width


@triton.jit
def _centred(values: tl.tensor, mean: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.where((columns < width)[None, :], values - mean, 0.0)


@triton.jit
def _standardised(values: tl.tensor, columns: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """Whole rows with mean 0 and variance 1, and the factor that gave them that variance."""
    centred = _centred(values, _row_mean(values, width), columns, width)
    # Centring again removes the first mean's rounding error, which a nearly constant row would magnify.
    centred = _centred(centred, _row_mean(centred, width), columns, width)
    rstd = tl.rsqrt(_row_mean(centred * centred, width) + eps)
    return centred * rstd, rstd


@triton.jit
def _wide_moments(
    x: tl.tensor, rows: tl.tensor, height: tl.tensor, width: tl.tensor, eps: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The mean and 1 / standard deviation of one row that is wider than a tile."""
    sums = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        sums += load_tile(x, rows, first + tl.arange(0, COLUMNS), height, width)
    mean = _row_mean(sums, width)
    sums = tl.zeros((1, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        centred = _centred(load_tile(x, rows, columns, height, width), mean, columns, width)
        sums += centred
        squares += centred * centred
    error = _row_mean(sums, width)
    return mean + error, tl.rsqrt(tl.maximum(_row_mean(squares, width) - error * error, 0.0) + eps)


@triton.jit(do_not_specialize=["height"])
def _wide_statistics(
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's mean and rstd; with `grad`, also the two row means that backward subtracts."""
    rows = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    out = statistics + 4 * rows[:, None]
    mean, rstd = _wide_moments(x, rows, height, width, eps, COLUMNS)
    tl.store(out, mean)
    tl.store(out + 1, rstd)
    if grad is not None:
        sums = tl.zeros((1, COLUMNS), tl.float32)
        products = tl.zeros((1, COLUMNS), tl.float32)
        for first in range(0, width, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            weighted = load_tile(grad, rows, columns, height, width)
            if weight is not None:
                weighted *= load_vector(weight, columns, width)
            sums += weighted
            products += weighted * (load_tile(x, rows, columns, height, width) - mean)
        tl.store(out + 2, _row_mean(sums, width))
        tl.store(out + 3, _row_mean(products, width) * rstd)


@triton.jit(do_not_specialize=["height"])
def _layer_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    statistics: tl.tensor,
    dropout: tl.tuple,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, first = group_of_program(width, COLUMNS)
    rows = group * ROWS + tl.arange(0, ROWS)
    columns = first + tl.arange(0, COLUMNS)
    values = load_tile(x, rows, columns, height, width)
    if residual is not None:
        if dropout is not None:
            values = drop(values, rows, first, dropout)
        values += load_tile(residual, rows, columns, height, width)
        # Backward takes its statistics from the stored sum, so forward does too.
        values = values.to(summed.dtype.element_ty).to(tl.float32)
        store_tile(summed, rows, columns, height, width, values)
    if normed is not None:
        if statistics is None:
            values, _ = _standardised(values, columns, width, eps)
        else:
            known = statistics + 4 * rows[:, None]
            values = (values - tl.load(known)) * tl.load(known + 1)
        if weight is not None:
            values *= load_vector(weight, columns, width)
        if bias is not None:
            values += load_vector(bias, columns, width)
        store_tile(normed, rows, columns, height, width, values)


@triton.jit(do_not_specialize=["height", "groups"])
def _layer_norm_backward(
    grad_normed: tl.tensor,
    grad_summed: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    grad_sum: tl.tensor,
    grad_x: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    dropout: tl.tuple,
    eps: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, first = group_of_program(width, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    gain = 1.0 if weight is None else load_vector(weight, columns, width)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(height - group * ROWS, groups * ROWS)):
        rows = (group + turn * groups) * ROWS + tl.arange(0, ROWS)
        values = load_tile(summed, rows, columns, height, width)
        grad = load_tile(grad_normed, rows, columns, height, width)
        # Loaded here, to be in flight during the reductions.
        passing = 0.0 if grad_summed is None else load_tile(grad_summed, rows, columns, height, width)
        weighted = grad * gain
        if statistics is None:
            standard, rstd = _standardised(values, columns, width, eps)
            standard = tl.where((rows < height)[:, None], standard, 0.0)  # 0 * inf past the end, if eps is 0
            level = _row_mean(weighted, width)
            slope = _row_mean(weighted * standard, width)
        else:
            known = statistics + 4 * rows[:, None]
            rstd = tl.load(known + 1)
            standard = (values - tl.load(known)) * rstd
            level = tl.load(known + 2)
            slope = tl.load(known + 3)
        grad_weight += grad * standard
        grad_bias += grad
        result = (weighted - level - standard * slope) * rstd + passing
        store_tile(grad_sum, rows, columns, height, width, result)
        if grad_x is not None:
            if dropout is not None:
                result = drop(result, rows, first, dropout)
            store_tile(grad_x, rows, columns, height, width, result)
    part = parts + 2 * group * width + columns
    tl.store(part, tl.sum(grad_weight, 0), columns < width)
    tl.store(part + width, tl.sum(grad_bias, 0), columns < width)


def _tile(width: int) -> dict[str, int]:
    columns = max(power_of_two(width), 16) if width <= _WIDEST_TILE else _SMALLEST_TILE
    size = max(columns, _SMALLEST_TILE)
    return {"ROWS": size // columns, "COLUMNS": columns, "num_warps": size // _VALUES_A_WARP}


def _statistics(x: Tensor, grad: Tensor | None, weight: Tensor | None, eps: float) -> Tensor | None:
    """Four numbers a row, for rows that are wider than a tile."""
    if x.shape[1] <= _WIDEST_TILE:
        return None
    statistics = x.new_empty(len(x), 4, dtype=torch.float32)
    arguments = (grad, weight, statistics, float(eps), *x.shape)
    launch(_wide_statistics, (len(x),), x, *arguments, COLUMNS=_WIDEST_TILE, num_warps=8)
    return statistics


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normed: Tensor | None,
    summed: Tensor | None,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> None:
    """Without `normed`, only sums."""
    height, width = x.shape
    if width > _WIDEST_TILE and normed is not None and summed is not None:
        forward(x, residual, None, None, None, summed, eps, p, seed)
        x, residual, summed, seed = summed, None, None, None
    tile = _tile(width)
    grid = (ceil_div(height, tile["ROWS"]) * ceil_div(width, tile["COLUMNS"]),)
    statistics = None if normed is None else _statistics(x, None, None, eps)
    tensors = (x, residual, weight, bias, normed, summed, statistics)
    launch(_layer_norm_forward, grid, *tensors, dropout_argument(p, seed), float(eps), height, width, **tile)


def backward(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    grad_x: Tensor | None,
    grad_affine: Tensor,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> None:
    tile = _tile(summed.shape[1])
    grid, groups = summing_grid(summed, tile)
    parts = grad_affine.new_empty(groups, *grad_affine.shape)
    statistics = _statistics(summed, grad_normed, weight, eps)
    tensors = (grad_normed, grad_summed, summed, weight, grad_sum, grad_x, parts, statistics)
    numbers = (float(eps), groups, *summed.shape)
    launch(_layer_norm_backward, grid, *tensors, dropout_argument(p, seed), *numbers, **tile)
    sum_rows(parts, grad_affine)
