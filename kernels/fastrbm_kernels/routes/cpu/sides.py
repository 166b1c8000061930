"""One layer's share of an adaptive step, a tile at a time. reference/adaptive.py has the equations."""

from typing import NamedTuple

import numpy as np

from fastrbm_kernels.routes.cpu.compiler import helper
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import zeros
from fastrbm_kernels.routes.cpu.operands import Operand, Tile, new_matrix, new_operand, wide
from fastrbm_kernels.routes.cpu.rows import Rows, coming_after, read_row
from fastrbm_kernels.routes.cpu.vectors import Vector, full, load, load_within, multiply_add, store, total, where
from fastrbm_kernels.state import BIAS_GAIN

# A task takes a tile of at most so many rows and columns.
BLOCK_ROWS, PANEL_COLUMNS = 132, 64
# The sums that each tile adds to a step's figures.
SQUARED_MISSES, NUMERATOR, DENOMINATOR, FIGURES = range(4)


class Buffers(NamedTuple):
    """The first four are (rows, units), and are centred."""

    targets: np.ndarray
    sums: np.ndarray
    outputs: np.ndarray
    deltas: np.ndarray  # and once the gradient is known, its effects
    inputs: Operand  # what the layer last sent through W
    paired_deltas: np.ndarray
    target_totals: np.ndarray  # (blocks, units)
    delta_totals: np.ndarray
    bias_gradient: np.ndarray
    figures: np.ndarray  # (blocks, panels, FIGURES)


class Side(NamedTuple):
    bias: np.ndarray
    velocity: np.ndarray
    mean: np.ndarray
    slopes: tuple[float, float]
    buffers: Buffers


def new_buffers(rows: int, units: int, paired: bool) -> Buffers:
    blocks, panels = -(-rows // BLOCK_ROWS), -(-units // PANEL_COLUMNS)
    return Buffers(
        targets=new_matrix(rows, units),
        sums=new_matrix(rows, units),
        outputs=new_matrix(rows, units),
        deltas=new_matrix(rows, units),
        inputs=new_operand(rows, units, paired),
        paired_deltas=new_operand(rows, units, paired).down,
        target_totals=zeros(blocks, wide(units)),
        delta_totals=zeros(blocks, wide(units)),
        bias_gradient=zeros(wide(units)),
        figures=zeros(blocks, panels, FIGURES, dtype=np.float64),
    )


@helper
def tiles_of(side: Side, rows: int) -> int:
    return -(-rows // BLOCK_ROWS) * -(-len(side.bias) // PANEL_COLUMNS)


@helper
def tile_of(side: Side, rows: int, number: int) -> Tile:
    block, panel = divmod(number, -(-len(side.bias) // PANEL_COLUMNS))
    row, column = block * BLOCK_ROWS, panel * PANEL_COLUMNS
    stop_column = min(column + PANEL_COLUMNS, -(-len(side.bias) // LANES) * LANES)
    return Tile(row, min(row + BLOCK_ROWS, rows), column, stop_column)


@helper
def _slope(values: Vector, slopes: tuple[float, float]) -> Vector:
    return where(values < 0.0, slopes[1], slopes[0])


@helper
def read_targets(side: Side, data: Rows, order: np.ndarray, place: int, row: int, scale: np.ndarray) -> None:
    targets = side.buffers.targets
    read_row(data, order[place], coming_after(order, place), targets, row)
    for column in range(0, len(side.bias), LANES):
        scaled = load(targets, (row, column)) * load_within(scale, column)
        store(targets, (row, column), scaled - load_within(side.mean, column))


@helper
def activate(side: Side, tile: Tile) -> None:
    """The sums become the layer's own targets."""
    buffers = side.buffers
    for column in range(tile.first_column, tile.stop_column, LANES):
        bias, mean, running = load_within(side.bias, column), load_within(side.mean, column), full(0.0)
        for row in range(tile.first_row, tile.stop_row):
            sums = load(buffers.sums, (row, column)) + bias
            outputs = sums * _slope(sums, side.slopes) - mean
            store(buffers.targets, (row, column), outputs)
            running += outputs
        store(buffers.target_totals, (tile.first_row // BLOCK_ROWS, column), running)


@helper
def compare(side: Side, tile: Tile, published: bool) -> None:
    """From the sums to the outputs, and how they miss the targets."""
    buffers, block, squares = side.buffers, tile.first_row // BLOCK_ROWS, full(0.0)
    for column in range(tile.first_column, tile.stop_column, LANES):
        bias, mean, running = load_within(side.bias, column), load_within(side.mean, column), full(0.0)
        for row in range(tile.first_row, tile.stop_row):
            sums = load(buffers.sums, (row, column)) + bias
            slope = _slope(sums, side.slopes)
            outputs = sums * slope - mean
            miss = outputs - load(buffers.targets, (row, column))
            delta = miss * slope if published else miss
            store(buffers.sums, (row, column), sums)
            store(buffers.outputs, (row, column), outputs)
            store(buffers.deltas, (row, column), delta)
            squares = multiply_add(miss, miss, squares)
            running += delta
        store(buffers.delta_totals, (block, column), running)
    buffers.figures[block, tile.first_column // PANEL_COLUMNS, SQUARED_MISSES] = total(squares)


@helper
def add_blocks(totals: np.ndarray, rows: int, column: int) -> Vector:
    running = full(0.0)
    for block in range(-(-rows // BLOCK_ROWS)):
        running += load(totals, (block, column))
    return running


@helper
def measure_effects(side: Side, tile: Tile, rows: int, published: bool) -> None:
    """`deltas` hold the inputs times the gradient of W. The first block also writes the gradient of the bias."""
    buffers, numerator, denominator = side.buffers, full(0.0), full(0.0)
    bias_gain = 1.0 if published else BIAS_GAIN
    for column in range(tile.first_column, tile.stop_column, LANES):
        bias_gradient = add_blocks(buffers.delta_totals, rows, column)
        if tile.first_row == 0:
            store(buffers.bias_gradient, column, bias_gradient)
        for row in range(tile.first_row, tile.stop_row):
            effect = multiply_add(bias_gradient, bias_gain, load(buffers.deltas, (row, column)))
            if published:
                targets = load(buffers.targets, (row, column))
                slope = _slope(targets, side.slopes)
                effect *= slope
                numerator += effect * (slope * load(buffers.sums, (row, column)) - targets)
            else:
                effect *= 1 / rows
            denominator = multiply_add(effect, effect, denominator)
    figures = buffers.figures[tile.first_row // BLOCK_ROWS, tile.first_column // PANEL_COLUMNS]
    figures[NUMERATOR], figures[DENOMINATOR] = total(numerator), total(denominator)


@helper
def figure_of(side: Side, rows: int, figure: int) -> float:
    figures, running = side.buffers.figures, 0.0
    for block in range(-(-rows // BLOCK_ROWS)):
        for panel in range(figures.shape[1]):
            running += figures[block, panel, figure]
    return running


@helper
def dot(first: np.ndarray, second: np.ndarray) -> float:
    """The second may be longer."""
    running = full(0.0)
    for column in range(0, len(first), LANES):
        running = multiply_add(load_within(first, column), load(second, column), running)
    return np.float64(total(running))
