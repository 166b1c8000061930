"""The part of an adaptive step that needs the whole batch: its size, its log, and the biases' moves."""

import math
from typing import NamedTuple

import numpy as np

from fastrbm_kernels.routes.cpu.compiler import helper, int64
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.rows import Rows
from fastrbm_kernels.routes.cpu.sides import (
    DENOMINATOR,
    NUMERATOR,
    SQUARED_MISSES,
    Side,
    add_blocks,
    dot,
    figure_of,
    read_targets,
)
from fastrbm_kernels.routes.cpu.vectors import load, load_within, multiply_add, store, store_within
from fastrbm_kernels.state import (
    BIAS_GAIN,
    CENTRING_ROWS,
    LOG_DENOMINATORS,
    LOG_ERROR,
    LOG_NUMERATORS,
    LOG_STEPS,
    LONGEST_MOVE,
    MOMENTUM_ROWS,
    MOST_MOMENTUM,
    STEP_FRACTION,
)


class Steps(NamedTuple):
    """The arguments of a call."""

    data: Rows
    targets: Rows
    order: np.ndarray
    cooldown: np.ndarray
    weight: np.ndarray
    weight_velocity: np.ndarray
    visible: Side
    hidden: Side
    visible_scale: np.ndarray
    target_scale: np.ndarray
    tied: bool  # an RBM, not a supervised layer
    published: bool
    constant_step: float  # 0 unless that is the rule
    applies: bool
    log: np.ndarray
    shift: np.ndarray  # of the hidden mean, by the latest step


@helper
def read_example(steps: Steps, place: int, row: int) -> None:
    read_targets(steps.visible, steps.data, steps.order, place, row, steps.visible_scale)
    if not steps.tied:
        read_targets(steps.hidden, steps.targets, steps.order, place, row, steps.target_scale)


@helper
def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else 0.0


@helper
def momentum_of(rows: int) -> float:
    return 0.0 if rows == 1 else min(MOST_MOMENTUM, rows / (rows + MOMENTUM_ROWS))


@helper
def is_applied(steps: Steps, step: int) -> bool:
    return steps.applies and math.isfinite(steps.log[step, LOG_ERROR])


@helper
def _stable_terms(steps: Steps, rows: int, squared_gradient: float) -> tuple[float, float, float]:
    """The step, with its numerator and denominator."""
    squared_length = squared_gradient / (rows * rows)
    numerator, denominator = rows * squared_length, 0.0
    for number in range(1 + steps.tied):
        side = steps.visible if number else steps.hidden
        numerator += BIAS_GAIN * dot(side.buffers.bias_gradient, side.buffers.bias_gradient) / rows
        denominator += 0.0 if steps.constant_step else figure_of(side, rows, int64(DENOMINATOR))
    size = steps.constant_step or STEP_FRACTION * _ratio(numerator, denominator)
    if size * math.sqrt(squared_length) > LONGEST_MOVE:
        size = LONGEST_MOVE / math.sqrt(squared_length)
    return size, numerator, denominator


@helper
def _move_bias(side: Side, size: float, rows: int, published: bool) -> None:
    momentum = momentum_of(rows)
    for column in range(0, len(side.bias), LANES):
        move = load(side.buffers.bias_gradient, column) * (size if published else size * BIAS_GAIN / rows)
        if not published:
            velocity = multiply_add(load_within(side.velocity, column), momentum, move)
            store_within(side.velocity, column, velocity)
            move = multiply_add(velocity, momentum, move)
        store_within(side.bias, column, load_within(side.bias, column) - move)


@helper
def decide(steps: Steps, step: int, rows: int, squared_gradient: float) -> None:
    """Writes the step's log. If the step is to be applied, it moves the biases and the hidden mean."""
    log, hidden = steps.log[step], steps.hidden
    last = steps.visible if steps.tied else hidden
    log[LOG_ERROR] = figure_of(last, rows, int64(SQUARED_MISSES)) / (rows * len(last.bias))
    size, numerator, denominator = _stable_terms(steps, rows, squared_gradient)
    for number in range(2):
        side = last if number else hidden
        if steps.published:
            numerator = figure_of(side, rows, int64(NUMERATOR))
            denominator = figure_of(side, rows, int64(DENOMINATOR))
            size = _ratio(numerator, denominator)
        log[LOG_STEPS + number] = size * steps.cooldown[step]
        log[LOG_NUMERATORS + number], log[LOG_DENOMINATORS + number] = numerator, denominator
    if not is_applied(steps, step):
        return

    for number in range(1 + steps.tied):
        _move_bias(last if number else hidden, log[LOG_STEPS + number], rows, steps.published)
    if steps.tied and not steps.published:
        for column in range(0, len(hidden.bias), LANES):
            shift = add_blocks(hidden.buffers.target_totals, rows, column) / (rows + CENTRING_ROWS)
            store(steps.shift, column, shift)
            store_within(hidden.mean, column, load_within(hidden.mean, column) + shift)
