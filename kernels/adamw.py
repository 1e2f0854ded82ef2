"""One AdamW update of many parameters: a small launch that counts the step, then one pass over memory.

A `grad_factor` of NaN skips the step.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import ceil_div, launch
from fastlm.kernels.tensor_table import (
    BLOCK,
    ELEMENT_TYPES,
    address_of,
    block_at,
    block_mask,
    find_chunk,
    part_bounds,
    upload,
)
from fastlm.spec import AdamWSettings

_PARAMETER, _GRAD, _COUNT, _MEAN, _SQUARE, _PEAK = map(tl.constexpr, range(6))
_COUNTS_A_PROGRAM = tl.constexpr(128)


@triton.jit(do_not_specialize=["slots"])
def _count_step(
    table: tl.tensor,
    grad_factor: tl.tensor,
    corrections: tl.tensor,
    slots: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
) -> None:
    """Advances each slot's count, and leaves the factors that unbias its mean and its root mean square."""
    factor = tl.load(grad_factor)
    if factor != factor:
        return
    slot = tl.program_id(0) * _COUNTS_A_PROGRAM + tl.arange(0, _COUNTS_A_PROGRAM)
    inside = slot < slots
    counts = address_of(table, slots, tl.minimum(slot, slots - 1), _COUNT).to(tl.pointer_type(tl.float32))
    count = tl.load(counts, inside, 0.0).to(tl.float64) + 1
    tl.store(counts, count.to(tl.float32), inside)
    tl.store(corrections + slot, 1 / (1 - tl.exp(count * log_beta1)), inside)
    tl.store(corrections + slots + slot, 1 / tl.sqrt(1 - tl.exp(count * log_beta2)), inside)


@triton.jit
def _read(block: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(block, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["slots"])
def _adamw(
    table: tl.tensor,
    grad_factor: tl.tensor,
    corrections: tl.tensor,
    slots: tl.tensor,
    numbers: tl.tuple,
    ELEMENT: tl.constexpr,
    AMSGRAD: tl.constexpr,
) -> None:
    factor = tl.load(grad_factor)
    if factor != factor:
        return
    lr, decay, beta1, rate1, beta2, rate2, eps = numbers
    slot, start, length = find_chunk(table, slots)
    step_size = lr * tl.load(corrections + slot)
    unbias = tl.load(corrections + slots + slot)
    parameter_address = address_of(table, slots, slot, _PARAMETER)
    grad_address = address_of(table, slots, slot, _GRAD)
    mean_address = address_of(table, slots, slot, _MEAN)
    square_address = address_of(table, slots, slot, _SQUARE)
    peak_address = address_of(table, slots, slot, _PEAK) if AMSGRAD else square_address
    address_bits = parameter_address | grad_address | mean_address | square_address | peak_address
    for REST in tl.static_range(2):
        begin, end = part_bounds(address_bits, length, REST)
        for first in range(begin, end, BLOCK):
            inside = block_mask(first, length, REST)
            parameters = block_at(parameter_address, start + first, ELEMENT, REST)
            means = block_at(mean_address, start + first, ELEMENT, REST)
            squares = block_at(square_address, start + first, ELEMENT, REST)
            parameter = _read(parameters, inside)
            grad = _read(block_at(grad_address, start + first, ELEMENT, REST), inside)
            grad = (grad.to(tl.float64) * factor).to(tl.float32)
            mean = beta1 * _read(means, inside) + rate1 * grad
            square = beta2 * _read(squares, inside) + rate2 * grad * grad
            spread = square
            if AMSGRAD:
                peaks = block_at(peak_address, start + first, ELEMENT, REST)
                spread = tl.maximum(_read(peaks, inside), square, propagate_nan=tl.PropagateNan.ALL)
                tl.store(peaks, spread, inside)
            direction = mean / (tl.sqrt_rn(spread) * unbias + eps)
            tl.store(parameters, parameter * decay - step_size * direction, inside)
            tl.store(means, mean, inside)
            tl.store(squares, square, inside)


def step(slots: list[tuple[Tensor, ...]], grad_factor: Tensor, settings: AdamWSettings) -> None:
    lr, beta1, beta2, eps, weight_decay = map(float, settings)
    table, grid = upload(list(zip(*slots, strict=True)))
    corrections = table.new_empty(2, len(slots), dtype=torch.float32)
    common = (table, grad_factor, corrections, len(slots))
    # Kernels get floats as float32, which holds log(0.999) and 1 - 0.999 better than it could derive them.
    logs = (math.log(beta) if beta else -math.inf for beta in (beta1, beta2))
    numbers = (lr, 1 - lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    launch(_count_step, (ceil_div(len(slots), _COUNTS_A_PROGRAM.value),), *common, *logs)
    element = ELEMENT_TYPES[slots[0][0].dtype]
    launch(_adamw, grid, *common, numbers, ELEMENT=element, AMSGRAD=len(slots[0]) > _PEAK.value)
