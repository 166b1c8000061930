"""The phases of an adaptive step. Every rule, for the RBM and for the supervised layer, is made of these."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels import state
from fastrbm_kernels.routes.triton.tiles import (
    RUN,
    STRIP_ROWS,
    Team,
    add_outer,
    column_sums,
    from_the_end,
    gather_tile,
    load_run,
    load_tile,
    project,
    store_part,
    store_run,
    store_tile,
    tile_corner,
    tile_count,
    trimmed,
)

BIAS_GAIN = tl.constexpr(state.BIAS_GAIN)
CENTRING_ROWS = tl.constexpr(state.CENTRING_ROWS)


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled to do. An RBM is `tied`: it also goes down, and its W acts twice."""

    published: bool
    tied: bool
    updates: bool


class Side(NamedTuple):
    """One direction through W: up to the hidden units, or down to the visible ones. Activations are centred."""

    inputs: tl.tensor
    targets: tl.tensor
    outputs: tl.tensor
    delta: tl.tensor
    residual: tl.tensor  # published rule: q * (q * S - E)
    gradient: tl.tensor  # the stable rule has one for both sides
    wide_gradient: tl.tensor  # in fp32, for ranks to add together
    delta_parts: tl.tensor
    delta_total: tl.tensor
    bias: tl.tensor
    velocity: tl.tensor
    mean: tl.tensor
    positive_slope: tl.tensor
    negative_slope: tl.tensor


@triton.jit
def slope(sums: tl.tensor, side: Side) -> tl.tensor:
    return tl.where(sums >= 0, side.positive_slope, side.negative_slope)


@triton.jit
def gather(
    data: tl.tensor,
    data_rows: int,
    order: tl.tensor,
    rows: int,
    scale: tl.tensor,
    mean: tl.tensor,
    batch: tl.tensor,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PER_COLUMN: tl.constexpr,
) -> None:
    """Scales and centres in fp32, so that rounding to the operands' type costs an offset no digits."""
    tiles = tile_count(rows, WIDTH, STRIP_ROWS, RUN)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, WIDTH, STRIP_ROWS, RUN)
        values = gather_tile(data, data_rows, UNITS, order, rows, row, col, STRIP_ROWS, RUN)
        values *= load_run(scale, UNITS, col, RUN)[None, :] if PER_COLUMN else scale
        values -= load_run(mean, UNITS, col, RUN)[None, :]
        store_tile(batch, rows, WIDTH, row, col, values)


@triton.jit
def _activate(
    side: Side, inputs: tl.tensor, weight: tl.tensor, rows: int, row: int, col: int, S: tl.constexpr, DOWN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    sums = project(inputs, weight, rows, row, col, S, DOWN) + load_run(side.bias, UNITS, col, S.tile_units)[None, :]
    outputs = slope(sums, side) * sums - load_run(side.mean, UNITS, col, S.tile_units)[None, :]
    return sums, trimmed(outputs, rows, UNITS, row, col)


@triton.jit
def first_pass(
    up: Side, inputs: tl.tensor, weight: tl.tensor, parts: tl.tensor, rows: int, team: Team, S: tl.constexpr
) -> None:
    """The hidden units that the second pass up will aim at."""
    for block in range(team.first_block, tl.cdiv(rows, S.tile_rows), team.count):
        row = block * S.tile_rows
        for col in tl.range(
            team.member * S.tile_units, S.padded_hidden, team.members * S.tile_units, disable_licm=True
        ):
            outputs = _activate(up, inputs, weight, rows, row, col, S, False)[1]
            store_tile(up.targets, rows, S.padded_hidden, row, col, outputs)
            store_part(parts, block, S.padded_hidden, col, tl.sum(outputs, 0))


@triton.jit
def error_pass(
    side: Side, weight: tl.tensor, rows: int, team: Team, S: tl.constexpr, V: tl.constexpr, DOWN: tl.constexpr
) -> tl.tensor:
    """Compares one side with its targets. Returns this program's share of the squared error."""
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    WIDTH: tl.constexpr = S.padded_visible if DOWN else S.padded_hidden
    error = 0.0
    for block in range(team.first_block, tl.cdiv(rows, S.tile_rows), team.count):
        row = block * S.tile_rows
        for col in tl.range(team.member * S.tile_units, WIDTH, team.members * S.tile_units, disable_licm=True):
            sums, outputs = _activate(side, side.inputs, weight, rows, row, col, S, DOWN)
            if DOWN or not V.updates:
                store_tile(side.outputs, rows, WIDTH, row, col, outputs)
            targets = load_tile(side.targets, rows, WIDTH, row, col, S.tile_rows, S.tile_units).to(tl.float32)
            delta = outputs - targets
            if DOWN or not V.tied:
                error += tl.sum(delta * delta)
            if V.published:
                q = slope(targets, side)
                store_tile(
                    side.residual, rows, WIDTH, row, col, trimmed(q * (q * sums - targets), rows, UNITS, row, col)
                )
                delta *= slope(sums, side)
            store_tile(side.delta, rows, WIDTH, row, col, delta)
            store_part(side.delta_parts, block, WIDTH, col, tl.sum(delta, 0))
    return error


@triton.jit
def total_columns(
    parts: tl.tensor, total: tl.tensor, rows: int, turn: int, WIDTH: tl.constexpr, S: tl.constexpr, JOINED: tl.constexpr
) -> tl.tensor:
    """Adds up a vector's parts, unless the ranks already have. Returns this program's share of its squares."""
    squares, first = 0.0, (from_the_end() + turn * tl.num_programs(0) // 3) % tl.num_programs(0)
    for start in range(first * RUN, WIDTH, tl.num_programs(0) * RUN):
        if JOINED:
            sums = load_run(total, WIDTH, start, RUN)
        else:
            sums = column_sums(parts, tl.cdiv(rows, S.tile_rows), WIDTH, start, RUN)
            store_run(total, WIDTH, start, sums)
        squares += tl.sum(sums * sums)
    return squares


@triton.jit
def _settle(gradient: tl.tensor, side: Side, row: int, col: int, S: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    store_tile(side.wide_gradient if PARTIAL else side.gradient, S.visible, S.padded_hidden, row, col, gradient)
    return tl.sum(gradient * gradient)


@triton.jit
def gradients(
    up: Side, down: Side, rows: int, S: tl.constexpr, V: tl.constexpr, PARTIAL: tl.constexpr, JOINED: tl.constexpr
) -> tl.tensor:
    """W's gradients, summed over the batch. Returns this program's share of the stable rule's squared length.

    On several ranks it runs twice: PARTIAL before the all-reduce, and JOINED after it.
    """
    SIDE: tl.constexpr = S.weight_side
    squares = 0.0
    tiles = tile_count(S.visible, S.padded_hidden, SIDE, SIDE)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, SIDE, SIDE)
        zeros = tl.zeros((SIDE, SIDE), tl.float32)
        if JOINED:
            gradient = load_tile(up.wide_gradient, S.visible, S.padded_hidden, row, col, SIDE, SIDE)
        else:
            gradient = add_outer(zeros, up.inputs, up.delta, rows, row, col, S)
            if V.tied and not V.published:
                gradient = add_outer(gradient, down.delta, down.inputs, rows, row, col, S)
        squares += _settle(gradient, up, row, col, S, PARTIAL)
        if V.tied and V.published:
            if JOINED:
                gradient = load_tile(down.wide_gradient, S.visible, S.padded_hidden, row, col, SIDE, SIDE)
            else:
                gradient = add_outer(zeros, down.delta, down.inputs, rows, row, col, S)
            _settle(gradient, down, row, col, S, PARTIAL)
    return squares


@triton.jit
def line_search(
    side: Side, rows: int, first: tl.tensor, S: tl.constexpr, V: tl.constexpr, DOWN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of a numerator and denominator. The gradient's effect is reduced, never stored."""
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    WIDTH: tl.constexpr = S.padded_visible if DOWN else S.padded_hidden
    numerator, denominator = 0.0, 0.0
    tiles = tile_count(rows, WIDTH, S.tile_rows, S.tile_units)
    for tile in tl.range(first, tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, WIDTH, S.tile_rows, S.tile_units)
        effect = project(side.inputs, side.gradient, rows, row, col, S, DOWN)
        effect += (1.0 if V.published else BIAS_GAIN) * load_run(side.delta_total, UNITS, col, S.tile_units)[None, :]
        effect = trimmed(effect, rows, UNITS, row, col)
        if V.published:
            residual = load_tile(side.residual, rows, WIDTH, row, col, S.tile_rows, S.tile_units)
            numerator += tl.sum(effect * residual.to(tl.float32))
            effect *= slope(load_tile(side.targets, rows, WIDTH, row, col, S.tile_rows, S.tile_units), side)
        denominator += tl.sum(effect * effect)
    return numerator, denominator


@triton.jit
def _move_bias(
    side: Side, units: int, start: int, step: tl.tensor, momentum: tl.tensor, extra: tl.tensor, V: tl.constexpr
) -> None:
    COUNT: tl.constexpr = extra.shape[0]
    move = step * load_run(side.delta_total, units, start, COUNT)
    if not V.published:
        velocity = momentum * load_run(side.velocity, units, start, COUNT) + BIAS_GAIN * move
        move = BIAS_GAIN * move + momentum * velocity
    bias = load_run(side.bias, units, start, COUNT) - move + extra
    tl.debug_barrier()  # several warps may each have to read a value before one of them writes it
    store_run(side.bias, units, start, bias)
    if not V.published:
        store_run(side.velocity, units, start, velocity)


@triton.jit
def update(
    s: state.AdaptiveState,
    up: Side,
    down: Side,
    operand: tl.tensor,
    hidden_total: tl.tensor,
    up_step: tl.tensor,
    down_step: tl.tensor,
    momentum: tl.tensor,
    all_rows: tl.tensor,
    S: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Steps multiply the summed gradients. A program takes whole rows of W, so it can re-centre their biases."""
    RECENTRES: tl.constexpr = V.tied and not V.published
    for row in tl.range(tl.program_id(0) * STRIP_ROWS, S.visible, tl.num_programs(0) * STRIP_ROWS, disable_licm=True):
        recentring = tl.zeros((STRIP_ROWS, RUN), tl.float32)
        for col in range(0, S.padded_hidden, RUN):
            move = up_step * load_tile(up.gradient, S.visible, S.padded_hidden, row, col, STRIP_ROWS, RUN).to(
                tl.float32
            )
            if not V.published:
                velocity = (
                    momentum * load_tile(s.weight_velocity, S.visible, S.hidden, row, col, STRIP_ROWS, RUN) + move
                )
                move += momentum * velocity
            elif V.tied:
                second = load_tile(down.gradient, S.visible, S.padded_hidden, row, col, STRIP_ROWS, RUN)
                move += down_step * second.to(tl.float32)
            weight = load_tile(s.weight, S.visible, S.hidden, row, col, STRIP_ROWS, RUN) - move
            tl.debug_barrier()  # the old values may have been loaded in more than one layout
            store_tile(s.weight, S.visible, S.hidden, row, col, weight)
            store_tile(operand, S.visible, S.padded_hidden, row, col, weight)
            if not V.published:
                store_tile(s.weight_velocity, S.visible, S.hidden, row, col, velocity)
            if RECENTRES:
                recentring += weight * load_run(hidden_total, S.hidden, col, RUN)[None, :]
        if V.tied:
            _move_bias(down, S.visible, row, down_step, momentum, tl.sum(recentring, 1) / (all_rows + CENTRING_ROWS), V)
    for start in range(from_the_end() * RUN, S.hidden, tl.num_programs(0) * RUN):
        _move_bias(up, S.hidden, start, up_step, momentum, tl.zeros((RUN,), tl.float32), V)
        if RECENTRES:
            shift = load_run(hidden_total, S.hidden, start, RUN) / (all_rows + CENTRING_ROWS)
            store_run(up.mean, S.hidden, start, load_run(up.mean, S.hidden, start, RUN) + shift)
