"""Half a block-Gibbs sweep, for sampling and for training, and the random stream that it draws from."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton.columns import project_to_slots, quantiles, units_of_slots
from fastrbm_kernels.routes.triton.products import project, projection
from fastrbm_kernels.routes.triton.schedule import Team
from fastrbm_kernels.routes.triton.tiles import (
    Matrix,
    load_run,
    load_tile,
    store_part,
    store_tile,
    store_with_sums,
    trimmed,
)


class Stream(NamedTuple):
    """Where one half-sweep draws from."""

    seed: tl.tensor
    draw: tl.tensor
    first_chain: tl.tensor


class Rung(NamedTuple):
    """The inverse temperatures of one sweep and of the next. Each member of a team has a row of `log_weights`."""

    now: tl.tensor
    following: tl.tensor
    chain_stride: tl.tensor
    base_bias: tl.tensor
    log_weights: Matrix


class Statistics(NamedTuple):
    """What an update needs of its last sweep: column sums, and going up the states or their probabilities."""

    wanted: tl.tensor
    sampled: tl.tensor
    matrix: Matrix
    parts: Matrix


@triton.jit
def reserve_draws(rng: tl.tensor, first_draw: tl.tensor, count: tl.tensor) -> None:
    """Advances the caller's draw number at once. Phases read the old one from scratch memory, so none races with it."""
    if tl.program_id(0) == 0:
        old = tl.atomic_add(rng + 1, count, sem="relaxed", scope="gpu")
        tl.store(first_draw.to(tl.pointer_type(tl.int64)), old)


@triton.jit
def stream_of(rng: tl.tensor, first_draw: tl.tensor, half_sweeps_done: tl.tensor, first_chain: tl.tensor) -> Stream:
    return Stream(tl.load(rng), tl.load(first_draw.to(tl.pointer_type(tl.int64))) + half_sweeps_done, first_chain)


@triton.jit
def uniforms(stream: Stream, row: int, col: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """A tile of reference.random.philox_uniforms."""
    zero = tl.zeros((ROWS // 2, COLS // 2), tl.int32)
    chain_pair = zero + ((stream.first_chain + row) // 2 + tl.arange(0, ROWS // 2))[:, None]
    unit_pair = zero + (col // 2 + tl.arange(0, COLS // 2))[None, :]
    low_draw = zero + stream.draw.to(tl.int32)
    high_draw = zero + (stream.draw >> 32).to(tl.int32)
    a, b, c, d = tl.philox(stream.seed, chain_pair, unit_pair, low_draw, high_draw)
    halves = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (ROWS // 16, 8, COLS, 2))
    bits = tl.reshape(tl.permute(halves, (0, 3, 1, 2)), (ROWS, COLS))
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _temperatures(of_sweep: tl.tensor, rung: Rung, row: int, COUNT: tl.constexpr) -> tl.tensor:
    chain = row + tl.arange(0, COUNT)
    return tl.load(of_sweep + chain.to(tl.int64) * rung.chain_stride, chain < rung.log_weights.width, 0)


@triton.jit
def _add_log_weights(rung: Rung, member: tl.tensor, row: int, log_ratios: tl.tensor) -> None:
    COUNT: tl.constexpr = log_ratios.shape[0]
    change = _temperatures(rung.following, rung, row, COUNT) - _temperatures(rung.now, rung, row, COUNT)
    chains = rung.log_weights.width
    so_far = load_run(rung.log_weights.start + member.to(tl.int64) * chains, chains, row, COUNT)
    tl.debug_barrier()  # several warps hold each sum, and the next tile reads it again
    store_part(rung.log_weights, member, row, so_far + (change * log_ratios).to(tl.float64))
    tl.debug_barrier()


@triton.jit
def half_sweep(
    source: Matrix,
    weight: Matrix,
    bias: tl.tensor,
    states: Matrix,
    team: Team,
    stream: Stream,
    rung: Rung,
    clamped: tl.tensor,
    statistics: Statistics,
    S: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    """Draws `states` given `source`. `rung`, `clamped` and `statistics` may each be None."""
    UNITS: tl.constexpr = S.visible if DOWN else S.hidden
    chains = states.height
    factors = projection(source, weight, S, DOWN)
    for block in tl.range(team.first_block, tl.cdiv(chains, S.tile_rows), team.count, disable_licm=True):
        row = block * S.tile_rows
        for col in tl.range(team.member * S.tile_units, states.width, team.members * S.tile_units, disable_licm=True):
            field = project(factors, row, col, S, DOWN)
            own_bias = load_run(bias, UNITS, col, S.tile_units)[None, :]
            if rung is None:
                logits = field + own_bias
            else:
                base = load_run(rung.base_bias + (0 if DOWN else S.visible), UNITS, col, S.tile_units)[None, :]
                own_bias -= base
                field += own_bias
                logits = base + _temperatures(rung.now, rung, row, S.tile_rows)[:, None] * field
            probabilities = tl.sigmoid(logits)
            drawn = tl.where(uniforms(stream, row, col, S.tile_rows, S.tile_units) < probabilities, 1.0, 0.0)
            if clamped is not None:
                fixed = load_tile(Matrix(clamped, chains, UNITS), row, col, S.tile_rows, S.tile_units) != 0
                drawn = tl.where(fixed, load_tile(states, row, col, S.tile_rows, S.tile_units).to(tl.float32), drawn)
            drawn = trimmed(drawn, chains, UNITS, row, col)
            store_tile(states, row, col, drawn)
            if rung is not None:
                # The log-ratio of model to base is h.bh, from the way up, plus v.field, from the way down.
                _add_log_weights(rung, team.member, row, tl.sum(drawn * (field if DOWN else own_bias), 1))
            if statistics is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
                if statistics.wanted:
                    if DOWN:
                        store_part(statistics.parts, block, col, tl.sum(drawn, 0))
                    else:
                        values = tl.where(statistics.sampled, drawn, trimmed(probabilities, chains, UNITS, row, col))
                        store_with_sums(statistics.matrix, statistics.parts, row, col, values)


@triton.jit
def mixed_half_sweep(
    hidden: Matrix,
    weight: Matrix,
    bias: tl.tensor,
    states: Matrix,
    team: Team,
    stream: Stream,
    rung: Rung,
    clamped: tl.tensor,
    statistics: Statistics,
    layout: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`half_sweep` down to mixed units, through tiles of slots."""
    chains = states.height
    for block in tl.range(team.first_block, tl.cdiv(chains, S.tile_rows), team.count, disable_licm=True):
        row = block * S.tile_rows
        for first in tl.range(team.member * S.tile_units, S.slots, team.members * S.tile_units, disable_licm=True):
            units = units_of_slots(layout, first, S)
            is_real = (units >= 0) & (units < S.visible)
            field = project_to_slots(hidden, weight, units, row, S) + tl.load(bias + units, is_real, 0)[None, :]
            if rung is None:
                logits = field
            else:
                base = tl.load(rung.base_bias + units, is_real, 0)[None, :]
                field -= base
                logits = base + _temperatures(rung.now, rung, row, S.tile_rows)[:, None] * field
            noise = uniforms(stream, row, first // S.codes, S.tile_rows, S.tile_units // S.codes)
            chain = (row + tl.arange(0, S.tile_rows)[:, None]).to(tl.int64)
            drawn = tl.where(chain < chains, quantiles(logits, noise, units, first, S), 0.0)
            places, inside = (
                states.start + chain * states.width + units[None, :],
                (chain < chains) & (units >= 0)[None, :],
            )
            if clamped is not None:
                fixed = tl.load(clamped + chain * S.visible + units[None, :], inside & is_real[None, :], 0) != 0
                drawn = tl.where(fixed, tl.load(places, fixed, 0).to(tl.float32), drawn)
                inside &= ~fixed
            tl.store(places, drawn, inside)
            if rung is not None:
                _add_log_weights(rung, team.member, row, tl.sum(drawn * field, 1))
            if statistics is not None:
                sums = statistics.parts.start + tl.cast(block, tl.int64) * statistics.parts.width + units
                tl.store(sums, tl.sum(drawn, 0), (units >= 0) & statistics.wanted)
