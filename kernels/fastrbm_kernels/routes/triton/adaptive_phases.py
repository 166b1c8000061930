"""The phases of an adaptive step. Every rule, for the RBM and for the supervised layer, is made of these."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels import state
from fastrbm_kernels.routes.triton.products import Factors, add_outer, outer_product, project, projection
from fastrbm_kernels.routes.triton.schedule import Team, from_the_end
from fastrbm_kernels.routes.triton.tiles import (
    RUN,
    STRIP_ROWS,
    Matrix,
    column_sums,
    gather_tile,
    load_run,
    load_strip,
    load_tile,
    store_part,
    store_run,
    store_share,
    store_tile,
    tile_corner,
    tile_count,
    trimmed,
    zero_tile,
)

BIAS_GAIN = tl.constexpr(state.BIAS_GAIN)
CENTRING_ROWS = tl.constexpr(state.CENTRING_ROWS)


class Flags(NamedTuple):
    """What a kernel is compiled to do. An RBM is `tied`: it also goes down, and its W acts twice."""

    published: bool
    constant: bool
    tied: bool
    updates: bool
    distributed: bool


class Columns(NamedTuple):
    """Column sums: of each block of rows, and then of the batch."""

    parts: Matrix
    total: tl.tensor


class Side(NamedTuple):
    """One direction through W: up to the hidden units, or down to the visible ones. Activations are centred."""

    inputs: Matrix
    targets: Matrix
    outputs: Matrix
    delta: Matrix
    residual: Matrix  # published rule: q * (q * S - E)
    gradient: Matrix  # the stable rule has one for both sides
    wide_gradient: Matrix  # in fp32, for ranks to add together
    delta_sums: Columns
    numerator: tl.tensor  # in shares
    denominator: tl.tensor
    bias: tl.tensor
    velocity: tl.tensor
    mean: tl.tensor
    positive_slope: tl.tensor
    negative_slope: tl.tensor


class Workspace(NamedTuple):
    weight: Matrix
    up: Side
    down: Side
    hidden_sums: Columns  # of the first pass up
    all_rows: tl.tensor
    error: tl.tensor  # this and the rest are in shares
    weight_squares: tl.tensor
    bias_squares: tl.tensor


@triton.jit
def _slope(sums: tl.tensor, side: Side) -> tl.tensor:
    return tl.where(sums >= 0, side.positive_slope, side.negative_slope)


@triton.jit
def gather(
    data: Matrix, order: tl.tensor, scale: tl.tensor, mean: tl.tensor, batch: Matrix, PER_COLUMN: tl.constexpr
) -> None:
    """Scales and centres in fp32, so that rounding to the operands' type costs an offset no digits."""
    tiles = tile_count(batch.height, batch.width, STRIP_ROWS, RUN)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, batch.width, STRIP_ROWS, RUN)
        values = gather_tile(data, order, batch.height, row, col + tl.arange(0, RUN)[None, :], STRIP_ROWS)
        values *= load_run(scale, data.width, col, RUN)[None, :] if PER_COLUMN else scale
        values -= load_run(mean, data.width, col, RUN)[None, :]
        store_tile(batch, row, col, values)


@triton.jit
def _sums(side: Side, factors: Factors, row: int, col: int, S: tl.constexpr, DOWN: tl.constexpr) -> tl.tensor:
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    return project(factors, row, col, S, DOWN) + load_run(side.bias, UNITS, col, S.tile_units)[None, :]


@triton.jit
def _activate(sums: tl.tensor, side: Side, units: int, row: int, col: int) -> tl.tensor:
    outputs = _slope(sums, side) * sums - load_run(side.mean, units, col, sums.shape[1])[None, :]
    return trimmed(outputs, side.targets.height, units, row, col)


@triton.jit
def first_pass(work: Workspace, team: Team, S: tl.constexpr) -> None:
    """The hidden units that the second pass up will aim at."""
    hidden = work.up.targets
    factors = projection(work.down.targets, work.weight, S, DOWN=False)
    for block in tl.range(team.first_block, tl.cdiv(hidden.height, S.tile_rows), team.count, disable_licm=True):
        row = block * S.tile_rows
        for col in tl.range(team.member * S.tile_units, hidden.width, team.members * S.tile_units, disable_licm=True):
            sums = _sums(work.up, factors, row, col, S, DOWN=False)
            outputs = _activate(sums, work.up, S.hidden, row, col)
            store_tile(hidden, row, col, outputs)
            store_part(work.hidden_sums.parts, block, col, tl.sum(outputs, 0))


@triton.jit
def error_pass(work: Workspace, team: Team, S: tl.constexpr, F: tl.constexpr, DOWN: tl.constexpr) -> None:
    """Compares one side with its targets. The error that is logged is an RBM's on the way down."""
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    LOGGED: tl.constexpr = DOWN or not F.tied
    side = work.down if DOWN else work.up
    rows = side.targets.height
    factors = projection(side.inputs, work.weight, S, DOWN)
    error = 0.0
    for block in tl.range(team.first_block, tl.cdiv(rows, S.tile_rows), team.count, disable_licm=True):
        row = block * S.tile_rows
        for col in tl.range(
            team.member * S.tile_units, side.targets.width, team.members * S.tile_units, disable_licm=True
        ):
            sums = _sums(side, factors, row, col, S, DOWN)
            if F.published:  # each rule loads its targets where that keeps the fewest tiles in registers
                targets = load_tile(side.targets, row, col, S.tile_rows, S.tile_units).to(tl.float32)
                q = _slope(targets, side)
                store_tile(side.residual, row, col, trimmed(q * (q * sums - targets), rows, UNITS, row, col))
            outputs = _activate(sums, side, UNITS, row, col)
            if DOWN or not F.updates:
                store_tile(side.outputs, row, col, outputs)
            if not F.published:
                targets = load_tile(side.targets, row, col, S.tile_rows, S.tile_units).to(tl.float32)
            delta = outputs - targets
            if LOGGED:
                error += tl.sum(delta * delta)
            if F.published:
                delta *= _slope(sums, side)
            store_tile(side.delta, row, col, delta)
            store_part(side.delta_sums.parts, block, col, tl.sum(delta, 0))
    if LOGGED:
        store_share(work.error, error)
        if tl.program_id(0) == 0:
            tl.store(work.all_rows, rows)


@triton.jit
def _total_columns(sums: Columns, turn: int, JOINED: tl.constexpr) -> tl.tensor:
    """Adds up a vector's parts, unless the ranks already have. Returns this program's share of its squares."""
    first_run = (from_the_end() + turn * tl.num_programs(0) // 3) % tl.num_programs(0)
    squares = 0.0
    for start in range(first_run * RUN, sums.parts.width, tl.num_programs(0) * RUN):
        if JOINED:
            total = load_run(sums.total, sums.parts.width, start, RUN)
        else:
            total = column_sums(sums.parts, start, RUN)
            store_run(sums.total, sums.parts.width, start, total)
        squares += tl.sum(total * total)
    return squares


@triton.jit
def _total_vectors(work: Workspace, F: tl.constexpr, JOINED: tl.constexpr) -> None:
    squares = _total_columns(work.up.delta_sums, turn=0, JOINED=JOINED)
    if F.tied:
        squares += _total_columns(work.down.delta_sums, turn=1, JOINED=JOINED)
        _total_columns(work.hidden_sums, turn=2, JOINED=JOINED)
    store_share(work.bias_squares, squares)


@triton.jit
def gradients(work: Workspace, S: tl.constexpr, F: tl.constexpr) -> None:
    """The gradients, summed over the batch. On several ranks W's stay in fp32, and `join_gradients` follows."""
    up, down = work.up, work.down
    up_factors = outer_product(up.inputs, up.delta, S)
    if F.tied:
        down_factors = outer_product(down.delta, down.inputs, S)
    squares = 0.0
    tiles = tile_count(S.visible, S.padded_hidden, S.weight_rows, S.weight_cols)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, S.weight_rows, S.weight_cols)
        zeros = zero_tile(S.weight_rows, S.weight_cols)
        gradient = add_outer(zeros, up_factors, row, col, S)
        if F.tied and not F.published:
            gradient = add_outer(gradient, down_factors, row, col, S)
        store_tile(up.wide_gradient if F.distributed else up.gradient, row, col, gradient)
        if not (F.published or F.distributed):
            squares += tl.sum(gradient * gradient)
        if F.tied and F.published:
            gradient = add_outer(zeros, down_factors, row, col, S)
            store_tile(down.wide_gradient if F.distributed else down.gradient, row, col, gradient)
    store_share(work.weight_squares, squares)
    _total_vectors(work, F, JOINED=False)


@triton.jit
def join_gradients(work: Workspace, S: tl.constexpr, F: tl.constexpr) -> None:
    """Rounds the sums that the all-reduce left to operands, and measures them."""
    squares = 0.0
    tiles = tile_count(S.visible, S.padded_hidden, STRIP_ROWS, RUN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, STRIP_ROWS, RUN)
        gradient = load_strip(work.up.wide_gradient, row, col)
        store_tile(work.up.gradient, row, col, gradient)
        squares += tl.sum(gradient * gradient)
        if F.tied and F.published:
            store_tile(work.down.gradient, row, col, load_strip(work.down.wide_gradient, row, col))
    store_share(work.weight_squares, squares)
    _total_vectors(work, F, JOINED=True)


@triton.jit
def line_search(side: Side, first_tile: tl.tensor, S: tl.constexpr, F: tl.constexpr, DOWN: tl.constexpr) -> None:
    """One side's numerator and denominator. The gradient's effect is reduced, never stored."""
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    rows = side.targets.height
    factors = projection(side.inputs, side.gradient, S, DOWN)
    numerator = 0.0
    denominator = 0.0
    tiles = tile_count(rows, side.targets.width, S.tile_rows, S.tile_units)
    for tile in tl.range(first_tile, tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, side.targets.width, S.tile_rows, S.tile_units)
        effect = project(factors, row, col, S, DOWN)
        bias_gradient = load_run(side.delta_sums.total, UNITS, col, S.tile_units)[None, :]
        effect = trimmed(effect + (1.0 if F.published else BIAS_GAIN) * bias_gradient, rows, UNITS, row, col)
        if F.published:
            numerator += tl.sum(effect * load_tile(side.residual, row, col, S.tile_rows, S.tile_units).to(tl.float32))
            effect *= _slope(load_tile(side.targets, row, col, S.tile_rows, S.tile_units), side)
        denominator += tl.sum(effect * effect)
    store_share(side.numerator, numerator)
    store_share(side.denominator, denominator)


@triton.jit
def _move_bias(
    side: Side, units: int, start: int, step: tl.tensor, momentum: tl.tensor, extra: tl.tensor, F: tl.constexpr
) -> None:
    COUNT: tl.constexpr = extra.shape[0]
    move = step * load_run(side.delta_sums.total, units, start, COUNT)
    if not F.published:
        velocity = momentum * load_run(side.velocity, units, start, COUNT) + BIAS_GAIN * move
        move = BIAS_GAIN * move + momentum * velocity
    bias = load_run(side.bias, units, start, COUNT) - move + extra
    tl.debug_barrier()  # several warps may each have to read a value before one of them writes it
    store_run(side.bias, units, start, bias)
    if not F.published:
        store_run(side.velocity, units, start, velocity)


@triton.jit
def update(
    model: state.AdaptiveState,
    work: Workspace,
    up_step: tl.tensor,
    down_step: tl.tensor,
    momentum: tl.tensor,
    all_rows: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Steps multiply the summed gradients. A program takes whole rows of W, so it can re-centre their biases."""
    RECENTRES: tl.constexpr = F.tied and not F.published
    weights = Matrix(model.weight, S.visible, S.hidden)
    velocities = Matrix(model.weight_velocity, S.visible, S.hidden)
    for row in tl.range(tl.program_id(0) * STRIP_ROWS, S.visible, tl.num_programs(0) * STRIP_ROWS, disable_licm=True):
        recentring = zero_tile(STRIP_ROWS, RUN)
        for col in tl.range(0, S.padded_hidden, RUN, disable_licm=True):
            move = up_step * load_strip(work.up.gradient, row, col)
            if not F.published:
                velocity = momentum * load_strip(velocities, row, col) + move
                move += momentum * velocity
            elif F.tied:
                move += down_step * load_strip(work.down.gradient, row, col)
            weight = load_strip(weights, row, col) - move
            tl.debug_barrier()  # the old values may have been loaded in more than one layout
            store_tile(weights, row, col, weight)
            store_tile(work.weight, row, col, weight)
            if not F.published:
                store_tile(velocities, row, col, velocity)
            if RECENTRES:
                recentring += weight * load_run(work.hidden_sums.total, S.hidden, col, RUN)[None, :]
        if F.tied:
            correction = tl.sum(recentring, 1) / (all_rows + CENTRING_ROWS)
            _move_bias(work.down, S.visible, row, down_step, momentum, extra=correction, F=F)
    for start in range(from_the_end() * RUN, S.hidden, tl.num_programs(0) * RUN):
        _move_bias(work.up, S.hidden, start, up_step, momentum, extra=tl.zeros((RUN,), tl.float32), F=F)
        if RECENTRES:
            shift = load_run(work.hidden_sums.total, S.hidden, start, RUN) / (all_rows + CENTRING_ROWS)
            store_run(model.hidden_mean, S.hidden, start, load_run(model.hidden_mean, S.hidden, start, RUN) + shift)


@triton.jit
def write_uncentred(centred: Matrix, mean: tl.tensor, output: tl.tensor, units: int) -> None:
    tiles = tile_count(centred.height, units, STRIP_ROWS, RUN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, units, STRIP_ROWS, RUN)
        values = load_strip(centred, row, col) + load_run(mean, units, col, RUN)[None, :]
        store_tile(Matrix(output, centred.height, units), row, col, values)
