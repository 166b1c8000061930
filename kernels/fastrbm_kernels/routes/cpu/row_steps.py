"""Adaptive steps on one row each. The gradient has rank two and is never formed, so a step reads W only twice.

Each strip of W is used again while it is in the cache: by the last pass straight after the way down, and by the next
step's first pass straight after its update.
"""

import numpy as np

from fastrbm_kernels.routes.cpu.compiler import Kernel, helper, int64
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.sides import Side, activate, compare, dot, measure_effects, tile_of, tiles_of
from fastrbm_kernels.routes.cpu.step_size import Steps, decide, is_applied, read_example
from fastrbm_kernels.routes.cpu.vectors import full, load, load_within, multiply_add, store, store_within, total
from fastrbm_kernels.state import LOG_STEPS

_STRIP, _ROWS_AT_ONCE = 8, 4


@helper
def _send_up(sums: np.ndarray, inputs: np.ndarray, weight: np.ndarray, first: int, stop: int) -> None:
    """Adds some rows of W to the sums, which the first row starts afresh."""
    last = len(weight) - 1
    for row in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, weight.shape[1], LANES):
            running = load(sums, (0, column)) if row else full(0.0)
            for offset in range(_ROWS_AT_ONCE):  # the inputs' padding is 0
                weights = load_within(weight, (min(row + offset, last), column))
                running = multiply_add(weights, inputs[0, row + offset], running)
            store(sums, (0, column), running)


@helper
def _move_weight(steps: Steps, step: int, first: int, stop: int, inputs: np.ndarray) -> None:
    """`inputs` are those of the last pass."""
    weight, visible, hidden = steps.weight, steps.visible.buffers, steps.hidden.buffers
    centres = steps.tied and not steps.published
    # Single rows have no momentum, so only the last velocity is ever seen.
    keeps_velocity = not steps.published and step == len(steps.cooldown) - 1
    for row in range(first, stop):
        up = steps.log[step, LOG_STEPS] * inputs[0, row]
        down = steps.log[step, LOG_STEPS + 1] * visible.delta_totals[0, row] * np.float32(steps.tied)
        across = full(0.0)
        for column in range(0, weight.shape[1], LANES):
            move = multiply_add(
                load(hidden.delta_totals, (0, column)), up, load(hidden.target_totals, (0, column)) * down
            )
            moved = load_within(weight, (row, column)) - move
            store_within(weight, (row, column), moved)
            if keeps_velocity:
                store_within(steps.weight_velocity, (row, column), move)
            across = multiply_add(moved, load(steps.shift, column), across)
        if centres:
            steps.visible.bias[row] += total(across)


@helper
def _write_effect(side: Side, own_factor: float, other: np.ndarray, other_factor: float, published: bool) -> None:
    buffers, one = side.buffers, int64(1)
    for column in range(0, len(side.bias), LANES):
        own = load(buffers.delta_totals, (0, column)) * own_factor
        store(buffers.deltas, (0, column), own if published else multiply_add(load(other, column), other_factor, own))
    for number in range(tiles_of(side, one)):
        measure_effects(side, tile_of(side, one, number), one, published)


@helper
def _measure_gradient(steps: Steps, inputs: np.ndarray) -> float:
    """The gradient is x hidden_delta' + visible_delta y'. Returns its squared length."""
    x, y = inputs[0], steps.hidden.buffers.target_totals[0]
    visible_delta, hidden_delta = steps.visible.buffers.delta_totals[0], steps.hidden.buffers.delta_totals[0]
    x_x, y_y = dot(x[: len(visible_delta)], x), dot(y, y)
    x_delta, y_delta = dot(visible_delta, x), dot(hidden_delta, y)
    _write_effect(steps.hidden, x_x, y, x_delta, steps.published)
    if steps.tied:
        _write_effect(steps.visible, y_y, x, y_delta, steps.published)
    of_both = x_x * dot(hidden_delta, hidden_delta) + y_y * dot(visible_delta, visible_delta) + 2 * x_delta * y_delta
    return max(of_both, 0.0)


@Kernel
def row_steps(steps: Steps) -> None:
    """For a supervised layer, `target_totals` and the visible `delta_totals` stay 0."""
    visible, hidden, weight, count, one = steps.visible, steps.hidden, steps.weight, len(steps.cooldown), int64(1)
    inputs = visible.buffers.outputs
    for step in range(count + 1):
        if step < count:
            read_example(steps, step, int64(0))
        for first in range(0, len(weight), _STRIP):
            stop = min(first + _STRIP, len(weight))
            if step and is_applied(steps, step - 1):
                _move_weight(steps, step - 1, first, stop, inputs)
            if step < count:
                _send_up(hidden.buffers.sums, visible.buffers.targets, weight, first, stop)
        if step == count:
            break

        if steps.tied:
            for number in range(tiles_of(hidden, one)):
                activate(hidden, tile_of(hidden, one, number))
            for number in range(tiles_of(visible, one)):
                tile = tile_of(visible, one, number)
                stop = min(tile.stop_column, len(weight))
                for row in range(tile.first_column, stop):
                    visible.buffers.sums[0, row] = dot(weight[row], hidden.buffers.targets[0])
                compare(visible, tile, steps.published)
                _send_up(hidden.buffers.sums, inputs, weight, tile.first_column, stop)
        else:  # the next row takes this one's place before W is moved
            for column in range(0, len(weight), LANES):
                store(inputs, (0, column), load(visible.buffers.targets, (0, column)))
        for number in range(tiles_of(hidden, one)):
            compare(hidden, tile_of(hidden, one, number), steps.published)
        decide(steps, step, one, _measure_gradient(steps, inputs))
