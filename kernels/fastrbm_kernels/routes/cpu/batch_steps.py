"""Adaptive steps on batches, by dense products."""

from typing import NamedTuple

import numpy as np

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu.compiler import Kernel, boolean, helper, int64
from fastrbm_kernels.routes.cpu.dense import multiply
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.operands import (
    Tile,
    depth_of,
    new_matrix,
    new_operand,
    write_down,
    write_operand,
    write_transposed,
)
from fastrbm_kernels.routes.cpu.rows import batch_of
from fastrbm_kernels.routes.cpu.sides import Side, activate, compare, dot, measure_effects, tile_of, tiles_of
from fastrbm_kernels.routes.cpu.step_size import Steps, decide, is_applied, momentum_of, read_example
from fastrbm_kernels.routes.cpu.team import Seat, take_task, task_of
from fastrbm_kernels.routes.cpu.vectors import full, load, load_within, multiply_add, store_within, total
from fastrbm_kernels.state import LOG_STEPS

# A task takes so many rows of W, which make whole tiles of a product and of a transposition.
_STRIP = 48
_READ_ROWS = 32
_FIRST_UP, _DOWN, _LAST_UP = range(3)


class Directions(NamedTuple):
    """A (visible, hidden) matrix, as the right operand of the way up and of the way down."""

    up: np.ndarray
    down: np.ndarray


class Products(NamedTuple):
    paired: bool
    weight: Directions
    gradient: Directions
    up_gradient: np.ndarray  # or, under the stable rule, that of both ways
    down_gradient: np.ndarray
    squared_gradients: np.ndarray  # of each strip


def new_products(job: Job, paired: bool, published: bool) -> Products:
    visible, hidden = job.visible, job.hidden
    weight, gradient = (
        Directions(new_operand(visible, hidden, paired).down, new_operand(hidden, visible, paired).down)
        for _ in range(2)
    )
    gradients = new_matrix(visible, hidden), new_matrix(visible * published, hidden)
    return Products(paired, weight, gradient, *gradients, np.zeros(-(-visible // _STRIP)))


@helper
def _strip_of(steps: Steps, strip: int) -> Tile:
    visible, hidden = steps.weight.shape
    return Tile(strip * _STRIP, min((strip + 1) * _STRIP, visible), int64(0), -(-hidden // LANES) * LANES)


@helper
def _stage_weight(steps: Steps, products: Products, strip: Tile, scratch: np.ndarray) -> None:
    write_down(products.weight.up, steps.weight, strip, products.paired)
    if steps.tied:
        write_transposed(products.weight.down, steps.weight, strip, products.paired, scratch)


@helper
def _send(out: np.ndarray, tile: Tile, source: Side, right: np.ndarray, paired: bool) -> None:
    """A tile of the source's inputs times `right`."""
    first_row, stop_row, first_column, stop_column = tile
    inputs = source.buffers.inputs.across[first_row:stop_row, : depth_of(len(source.bias), paired)]
    columns = right[:, first_column:stop_column]
    multiply(out[first_row:stop_row, first_column:stop_column], inputs, columns, boolean(False), paired)


@helper
def _add_gradient(
    out: np.ndarray, strip: Tile, visible: np.ndarray, hidden: np.ndarray, rows: int, adds: bool, paired: bool
) -> None:
    first, stop, _, columns = strip
    left = visible[: depth_of(rows, paired), first:stop].T
    multiply(out[first:stop, :columns], left, hidden[:, :columns], adds, paired)


@helper
def _find_gradient(steps: Steps, products: Products, number: int, rows: int, scratch: np.ndarray) -> None:
    visible, hidden, strip, paired = (
        steps.visible.buffers,
        steps.hidden.buffers,
        _strip_of(steps, number),
        products.paired,
    )
    up = products.up_gradient
    down = products.down_gradient if steps.published else up
    _add_gradient(up, strip, visible.inputs.down, hidden.paired_deltas, rows, boolean(False), paired)
    if steps.tied:
        _add_gradient(down, strip, visible.paired_deltas, hidden.inputs.down, rows, not steps.published, paired)
        write_transposed(products.gradient.down, down, strip, paired, scratch)
    write_down(products.gradient.up, up, strip, paired)
    squares = 0.0
    for row in range(strip.first_row, strip.stop_row):
        squares += dot(up[row, : strip.stop_column], up[row])
    products.squared_gradients[number] = squares


@helper
def _move_weight(steps: Steps, products: Products, strip: Tile, step: int, rows: int) -> None:
    weight, velocities, momentum = steps.weight, steps.weight_velocity, momentum_of(rows)
    up_size, down_size = steps.log[step, LOG_STEPS], steps.log[step, LOG_STEPS + 1]
    published, tied = steps.published, steps.tied
    for row in range(strip.first_row, strip.stop_row):
        across = full(0.0)
        for column in range(0, strip.stop_column, LANES):
            place = (row, column)
            move = load(products.up_gradient, place) * (up_size if published else up_size / np.float32(rows))
            if not published:
                velocity = multiply_add(load_within(velocities, place), momentum, move)
                store_within(velocities, place, velocity)
                move = multiply_add(velocity, momentum, move)
            elif tied:
                move = multiply_add(load(products.down_gradient, place), down_size, move)
            moved = load_within(weight, place) - move
            store_within(weight, place, moved)
            across = multiply_add(moved, load(steps.shift, column), across)
        if tied and not published:
            steps.visible.bias[row] += total(across)


@helper
def _read_block(steps: Steps, start: int, rows: int, block: int, paired: bool) -> None:
    first, stop = block * _READ_ROWS, min((block + 1) * _READ_ROWS, rows)
    for row in range(first, stop):
        read_example(steps, start + row, row)
    buffers = steps.visible.buffers
    write_operand(buffers.inputs, buffers.targets, Tile(first, stop, int64(0), len(steps.visible.bias)), paired)


@helper
def _pass(side: Side, source: Side, weight: np.ndarray, tile: Tile, kind: int, published: bool, paired: bool) -> None:
    buffers = side.buffers
    _send(buffers.sums, tile, source, weight, paired)
    if kind == _FIRST_UP:
        activate(side, tile)
        write_operand(buffers.inputs, buffers.targets, tile, paired)
        return
    compare(side, tile, published)
    write_down(buffers.paired_deltas, buffers.deltas, tile, paired)
    if kind == _DOWN:
        write_operand(buffers.inputs, buffers.outputs, tile, paired)


@Kernel
def batch_steps(seat: Seat, work: tuple[Steps, Products], scratch: np.ndarray) -> None:
    steps, products = work
    visible, hidden, paired, published = steps.visible, steps.hidden, products.paired, steps.published
    count, strips = len(steps.cooldown), len(products.squared_gradients)
    while take_task(seat, strips):
        _stage_weight(steps, products, _strip_of(steps, task_of(seat)), scratch)

    for step in range(count):
        start, rows = batch_of(step, count, len(steps.order))
        while take_task(seat, -(-rows // _READ_ROWS)):
            _read_block(steps, start, rows, task_of(seat), paired)
        for kind in range(_FIRST_UP if steps.tied else _LAST_UP, _LAST_UP + 1):
            side, source = (visible, hidden) if kind == _DOWN else (hidden, visible)
            weight = products.weight.down if kind == _DOWN else products.weight.up
            while take_task(seat, tiles_of(side, rows)):
                _pass(side, source, weight, tile_of(side, rows, task_of(seat)), kind, published, paired)
        while take_task(seat, strips):
            _find_gradient(steps, products, task_of(seat), rows, scratch)

        hidden_tiles = tiles_of(hidden, rows)
        while take_task(seat, hidden_tiles + steps.tied * tiles_of(visible, rows)):
            goes_up = task_of(seat) < hidden_tiles
            side, source = (hidden, visible) if goes_up else (visible, hidden)
            tile = tile_of(side, rows, task_of(seat) - (0 if goes_up else hidden_tiles))
            if not steps.constant_step:
                _send(
                    side.buffers.deltas,
                    tile,
                    source,
                    products.gradient.up if goes_up else products.gradient.down,
                    paired,
                )
            measure_effects(side, tile, rows, published)
        while take_task(seat, int64(1)):
            squared_gradient = 0.0
            for strip in range(strips):
                squared_gradient += products.squared_gradients[strip]
            decide(steps, step, rows, squared_gradient)
        while take_task(seat, strips):
            if is_applied(steps, step):
                _move_weight(steps, products, _strip_of(steps, task_of(seat)), step, rows)
                if step < count - 1:
                    _stage_weight(steps, products, _strip_of(steps, task_of(seat)), scratch)
