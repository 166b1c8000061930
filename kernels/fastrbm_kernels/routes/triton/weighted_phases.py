"""The phases of an update from weighted persistent chains, other than its sweeps."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels import mixed
from fastrbm_kernels.routes.triton.columns import column_of_units, expanded
from fastrbm_kernels.routes.triton.products import add_outer, outer_product, project, projection
from fastrbm_kernels.routes.triton.schedule import from_the_end
from fastrbm_kernels.routes.triton.tiles import (
    RUN,
    Matrix,
    column_sums,
    gather_tile,
    is_finite,
    load_run,
    load_tile,
    store_part,
    store_run,
    store_tile,
    store_with_sums,
    tile_corner,
    tile_count,
    trimmed,
    zero_tile,
)
from fastrbm_kernels.state import WeightedState

LEAST_PRECISION, MOST_PRECISION = tl.constexpr(mixed.LEAST_PRECISION), tl.constexpr(mixed.MOST_PRECISION)
_GATHERED_COLUMNS = tl.constexpr(32)
# The largest value that a batch may hold: in fp16 the largest there is, and in fp32 one whose products stay finite.
_MOST_FP16, _MOST_FP32 = tl.constexpr(65504.0), tl.constexpr(2.0**60)


class Layer(NamedTuple):
    """One layer's values over the batch or over the chains, and their column sums at each stage."""

    matrix: Matrix
    parts: Matrix  # a row for each block of rows
    total: tl.tensor  # for ranks to add together
    mean: tl.tensor  # left by the weights' phase for the biases' phase


class Workspace(NamedTuple):
    """x and mu are the batch's visible values and hidden probabilities. v and h are the chains' statistics."""

    weight: Matrix
    hidden_states: Matrix
    x: Layer
    mu: Layer
    v: Layer
    h: Layer
    # What each tile's change of W takes from the biases, under centring.
    visible_corrections: Matrix
    hidden_corrections: Matrix
    # For ranks to add together.
    counts: tl.tensor
    positive: Matrix
    negative: Matrix


class Settings(NamedTuple):
    l1: float
    l2: float
    centered: float  # 0 or 1


@triton.jit
def gather(data: Matrix, order: tl.tensor, x: Layer, layout: tl.tensor, S: tl.constexpr) -> None:
    """Values out of range become NaN. An infinity would only saturate the hidden units, and so pass for sound."""
    MOST: tl.constexpr = _MOST_FP32 if x.matrix.start.dtype.element_ty == tl.float32 else _MOST_FP16
    rows = x.matrix.height
    tiles = tile_count(rows, S.padded_visible, S.tile_rows, _GATHERED_COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_visible, S.tile_rows, _GATHERED_COLUMNS)
        units = col + tl.arange(0, _GATHERED_COLUMNS)[None, :]
        if layout is None:
            values = gather_tile(data, order, rows, row, units, S.tile_rows)
        else:
            values = gather_tile(data, order, rows, row, column_of_units(layout, units, S), S.tile_rows)
            values = expanded(values, layout, units, S)
        values = tl.where(tl.abs(values) <= MOST, values, float("nan"))
        store_with_sums(x.matrix, x.parts, row, col, trimmed(values, rows, S.visible, row, col))


@triton.jit
def data_pass(state: WeightedState, work: Workspace, S: tl.constexpr) -> None:
    rows = work.x.matrix.height
    factors = projection(work.x.matrix, work.weight, S, DOWN=False)
    tiles = tile_count(rows, S.padded_hidden, S.tile_rows, S.tile_units)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, S.tile_rows, S.tile_units)
        logits = project(factors, row, col, S, DOWN=False)
        mu = tl.sigmoid(logits + load_run(state.hidden_bias, S.hidden, col, S.tile_units)[None, :])
        store_with_sums(work.mu.matrix, work.mu.parts, row, col, trimmed(mu, rows, S.hidden, row, col))


@triton.jit
def _store_total(layer: Layer) -> None:
    for start in range(from_the_end() * RUN, layer.parts.width, tl.num_programs(0) * RUN):
        store_run(layer.total, layer.parts.width, start, column_sums(layer.parts, start, RUN))


@triton.jit
def _store_product(visible: Layer, hidden: Layer, product: Matrix, first_tile: tl.tensor, S: tl.constexpr) -> None:
    factors = outer_product(visible.matrix, hidden.matrix, S)
    tiles = tile_count(S.visible, S.hidden, S.weight_rows, S.weight_cols)
    for tile in tl.range(first_tile, tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.hidden, S.weight_rows, S.weight_cols)
        zeros = zero_tile(S.weight_rows, S.weight_cols)
        store_tile(product, row, col, add_outer(zeros, factors, row, col, S))
    _store_total(visible)
    _store_total(hidden)


@triton.jit
def store_statistics(work: Workspace, S: tl.constexpr) -> None:
    """This rank's sums, for the all-reduce."""
    _store_product(work.x, work.mu, work.positive, tl.program_id(0), S)
    _store_product(work.v, work.h, work.negative, from_the_end(), S)
    if tl.program_id(0) == 0:
        tl.store(work.counts, work.x.matrix.height)
        tl.store(work.counts + 1, work.v.matrix.height)


@triton.jit
def _total(layer: Layer, start: int, COUNT: tl.constexpr, JOINED: tl.constexpr) -> tl.tensor:
    return load_run(layer.total, layer.parts.width, start, COUNT) if JOINED else column_sums(layer.parts, start, COUNT)


@triton.jit
def _are_squares(first: int, COUNT: tl.constexpr, GAUSSIAN: tl.constexpr) -> tl.tensor:
    unit = first + tl.arange(0, COUNT)
    return (unit >= GAUSSIAN) & (unit < 2 * GAUSSIAN)


@triton.jit
def update_weights(
    state: WeightedState,
    work: Workspace,
    rate: tl.tensor,
    beta: tl.tensor,
    settings: Settings,
    S: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    """Takes the sums from the all-reduce if JOINED, and otherwise makes each where it is needed."""
    ROWS: tl.constexpr = S.weight_rows
    COLS: tl.constexpr = S.weight_cols
    weight = Matrix(state.weight, S.visible, S.hidden)
    weight_average = Matrix(state.weight_average, S.visible, S.hidden)
    if JOINED:
        rows = tl.load(work.counts)
        chains = tl.load(work.counts + 1)
    else:
        rows = tl.cast(work.x.matrix.height, tl.float32)
        chains = tl.cast(work.v.matrix.height, tl.float32)
        positive = outer_product(work.x.matrix, work.mu.matrix, S)
        negative = outer_product(work.v.matrix, work.h.matrix, S)
    for tile in tl.range(
        tl.program_id(0), tile_count(S.visible, S.hidden, ROWS, COLS), tl.num_programs(0), disable_licm=True
    ):
        row, col = tile_corner(tile, S.hidden, ROWS, COLS)
        x = _total(work.x, row, ROWS, JOINED) / rows
        mu = _total(work.mu, col, COLS, JOINED) / rows
        v = beta * _total(work.v, row, ROWS, JOINED) / chains
        v += (1 - beta) * load_run(state.visible_average, S.visible, row, ROWS)
        h = beta * _total(work.h, col, COLS, JOINED) / chains
        h += (1 - beta) * load_run(state.hidden_average, S.hidden, col, COLS)
        if col == 0:
            store_run(work.x.mean, S.visible, row, x)
            store_run(work.v.mean, S.visible, row, v)
        if row == 0:
            store_run(work.mu.mean, S.hidden, col, mu)
            store_run(work.h.mean, S.hidden, col, h)
        if is_finite(tl.sum(mu)):  # a row with a NaN spoils every hidden unit, so all tiles agree
            if JOINED:
                fresh = load_tile(work.negative, row, col, ROWS, COLS)
            else:
                fresh = add_outer(zero_tile(ROWS, COLS), negative, row, col, S)
            average = beta / chains * fresh + (1 - beta) * load_tile(weight_average, row, col, ROWS, COLS)
            store_tile(weight_average, row, col, average)
            if JOINED:
                gradient = load_tile(work.positive, row, col, ROWS, COLS) - rows * average
            else:  # starting the second product from the first keeps one accumulator live, not two
                gradient = add_outer(-rows * average, positive, row, col, S)

            visible_centre = settings.centered * load_run(state.data_mean, S.visible, row, ROWS)[:, None]
            hidden_centre = settings.centered * mu[None, :]
            gradient = gradient / rows - visible_centre * (mu - h)[None, :] - (x - v)[:, None] * hidden_centre
            old = load_tile(weight, row, col, ROWS, COLS)
            moved = old + rate * (gradient - settings.l2 * old)
            shrunk = moved - tl.clamp(moved, -rate * settings.l1, rate * settings.l1)
            if S.gaussian:
                shrunk = tl.where(_are_squares(row, ROWS, S.gaussian)[:, None], old, shrunk)
            new = trimmed(shrunk, S.visible, S.hidden, row, col)
            visible_correction = tl.sum((new - old) * hidden_centre, 1)
            hidden_correction = tl.sum((new - old) * visible_centre, 0)
            tl.debug_barrier()  # the old weights may have been loaded in more than one layout
            store_tile(weight, row, col, new)
            store_tile(work.weight, row, col, new)
            store_part(work.visible_corrections, col // COLS, row, visible_correction)
            store_part(work.hidden_corrections, row // ROWS, col, hidden_correction)


@triton.jit
def _update_bias(
    bias: tl.tensor,
    average: tl.tensor,
    units: int,
    positive: Layer,
    negative: Layer,
    corrections: Matrix,
    rate: tl.tensor,
    first_run: tl.tensor,
    GAUSSIAN: tl.constexpr,
) -> None:
    for start in range(first_run * RUN, units, tl.num_programs(0) * RUN):
        new_average = load_run(negative.mean, units, start, RUN)
        move = rate * (load_run(positive.mean, units, start, RUN) - new_average)
        move -= column_sums(corrections, start, RUN)
        moved = load_run(bias, units, start, RUN) + move
        if GAUSSIAN:
            moved = tl.where(
                _are_squares(start, RUN, GAUSSIAN), tl.clamp(moved, LEAST_PRECISION, MOST_PRECISION), moved
            )
        store_run(bias, units, start, moved)
        store_run(average, units, start, new_average)


@triton.jit
def update_biases(state: WeightedState, work: Workspace, rate: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns whether the update is applied."""
    sound = is_finite(tl.load(work.mu.mean))
    if sound:
        _update_bias(
            bias=state.visible_bias,
            average=state.visible_average,
            units=S.visible,
            positive=work.x,
            negative=work.v,
            corrections=work.visible_corrections,
            rate=rate,
            first_run=from_the_end(),
            GAUSSIAN=S.gaussian,
        )
        _update_bias(
            bias=state.hidden_bias,
            average=state.hidden_average,
            units=S.hidden,
            positive=work.mu,
            negative=work.h,
            corrections=work.hidden_corrections,
            rate=rate,
            first_run=(from_the_end() + tl.num_programs(0) // 2) % tl.num_programs(0),
            GAUSSIAN=0,
        )
    return sound
