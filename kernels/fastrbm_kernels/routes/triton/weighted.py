"""Many updates of a Bernoulli RBM from weighted persistent chains, in one launch."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels.routes.triton.gibbs import Stream, sample_tile
from fastrbm_kernels.routes.triton.launch import Layout, Phase, Shape, as_numbers, lay_out, operand_type, run, shape_of
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.tiles import (
    ALL_PHASES,
    RUN,
    Team,
    add_outer,
    batch_bounds,
    column_sums,
    copy_matrix,
    from_the_end,
    gather_tile,
    grid_barrier,
    is_finite,
    load_run,
    load_tile,
    project,
    store_part,
    store_run,
    store_tile,
    team_barrier,
    team_of,
    tile_corner,
    tile_count,
    trimmed,
)
from fastrbm_kernels.state import AllReduce, UpdateRule, WeightedState

# On several ranks, STATISTICS, an all-reduce and JOINED_WEIGHTS take the place of WEIGHTS.
STAGE, DATA, DOWN, UP, WEIGHTS, STATISTICS, JOINED_WEIGHTS, BIASES, FINISH = (tl.constexpr(n) for n in range(9))


class Operands(NamedTuple):
    weight: int
    x: int
    mu: int
    v: int
    h: int
    h_statistic: int


class Sums(NamedTuple):
    # Column sums of each block of rows.
    x_parts: int
    mu_parts: int
    v_parts: int
    h_parts: int
    # What each tile's change of W takes from the biases, under centring.
    visible_corrections: int
    hidden_corrections: int
    # Left by the weights' phase for the biases' phase.
    x_mean: int
    mu_mean: int
    v_mean: int
    h_mean: int
    # From here on: what ranks add together.
    counts: int
    x_total: int
    mu_total: int
    v_total: int
    h_total: int
    positive: int
    negative: int


@triton.jit
def _gather(
    data: tl.tensor, data_rows: int, order: tl.tensor, rows: int, x: tl.tensor, parts: tl.tensor, S: tl.constexpr
) -> None:
    tiles = tile_count(rows, S.padded_visible, S.tile_rows, S.tile_units)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_visible, S.tile_rows, S.tile_units)
        values = gather_tile(data, data_rows, S.visible, order, rows, row, col, S.tile_rows, S.tile_units)
        _keep(values, x, parts, rows, row, col, S.visible, S.padded_visible)


@triton.jit
def _keep(
    values: tl.tensor, matrix: tl.tensor, parts: tl.tensor, rows: int, row: int, col: int, units: int, width: int
) -> None:
    """Stores a tile and its column sums. Summing the rounded values lets centring cancel exactly."""
    rounded = trimmed(values, rows, units, row, col).to(matrix.dtype.element_ty)
    store_tile(matrix, rows, width, row, col, rounded)
    store_part(parts, row // values.shape[0], width, col, tl.sum(rounded.to(tl.float32), 0))


@triton.jit
def _data_pass(
    s: WeightedState, low: tl.tensor, op: Operands, full: tl.tensor, at: Sums, rows: int, S: tl.constexpr
) -> None:
    tiles = tile_count(rows, S.padded_hidden, S.tile_rows, S.tile_units)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, S.tile_rows, S.tile_units)
        logits = project(low + op.x, low + op.weight, rows, row, col, S, False)
        mu = tl.sigmoid(logits + load_run(s.hidden_bias, S.hidden, col, S.tile_units)[None, :])
        _keep(mu, low + op.mu, full + at.mu_parts, rows, row, col, S.hidden, S.padded_hidden)


@triton.jit
def _half_sweep(
    s: WeightedState,
    low: tl.tensor,
    op: Operands,
    full: tl.tensor,
    at: Sums,
    chains: int,
    team: Team,
    stream: Stream,
    last: tl.tensor,
    sampled_hidden: tl.tensor,
    S: tl.constexpr,
    GOING_DOWN: tl.constexpr,
) -> None:
    """The last sweep of an update also leaves its statistics."""
    UNITS: tl.constexpr = S.visible if GOING_DOWN else S.hidden
    WIDTH: tl.constexpr = S.padded_visible if GOING_DOWN else S.padded_hidden
    source, states = low + (op.h if GOING_DOWN else op.v), low + (op.v if GOING_DOWN else op.h)
    bias = s.visible_bias if GOING_DOWN else s.hidden_bias
    for block in range(team.first_block, tl.cdiv(chains, S.tile_rows), team.count):
        row = block * S.tile_rows
        for col in tl.range(team.member * S.tile_units, WIDTH, team.members * S.tile_units, disable_licm=True):
            logits = project(source, low + op.weight, chains, row, col, S, GOING_DOWN)
            probabilities = tl.sigmoid(logits + load_run(bias, UNITS, col, S.tile_units)[None, :])
            drawn = trimmed(sample_tile(probabilities, stream, row, col), chains, UNITS, row, col)
            store_tile(states, chains, WIDTH, row, col, drawn)
            if last:
                if GOING_DOWN:
                    store_part(full + at.v_parts, block, WIDTH, col, tl.sum(drawn, 0))
                else:
                    statistic = tl.where(sampled_hidden != 0, drawn, probabilities)
                    _keep(statistic, low + op.h_statistic, full + at.h_parts, chains, row, col, UNITS, WIDTH)


@triton.jit
def _total(
    parts: tl.tensor, total: tl.tensor, rows: int, width: int, start: int, S: tl.constexpr, JOINED: tl.constexpr
) -> tl.tensor:
    if JOINED:
        sums = load_run(total, width, start, S.weight_side)
    else:
        sums = column_sums(parts, tl.cdiv(rows, S.tile_rows), width, start, S.weight_side)
    return sums


@triton.jit
def _totals(
    full: tl.tensor, at: Sums, rows: int, chains: int, row: int, col: int, S: tl.constexpr, JOINED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The column sums of x, mu, v and h along the edges of one tile of W."""
    return (
        _total(full + at.x_parts, full + at.x_total, rows, S.padded_visible, row, S, JOINED),
        _total(full + at.mu_parts, full + at.mu_total, rows, S.padded_hidden, col, S, JOINED),
        _total(full + at.v_parts, full + at.v_total, chains, S.padded_visible, row, S, JOINED),
        _total(full + at.h_parts, full + at.h_total, chains, S.padded_hidden, col, S, JOINED),
    )


@triton.jit
def _store_edges(full: tl.tensor, places: tl.tuple, values: tl.tuple, row: int, col: int, S: tl.constexpr) -> None:
    """Stores vectors for x, mu, v and h, each from the one tile that lies on its edge of W."""
    if col == 0:
        store_run(full + places[0], S.padded_visible, row, values[0])
        store_run(full + places[2], S.padded_visible, row, values[2])
    if row == 0:
        store_run(full + places[1], S.padded_hidden, col, values[1])
        store_run(full + places[3], S.padded_hidden, col, values[3])


@triton.jit
def _statistics(
    low: tl.tensor, op: Operands, full: tl.tensor, at: Sums, rows: int, chains: int, S: tl.constexpr
) -> None:
    SIDE: tl.constexpr = S.weight_side
    tiles = tile_count(S.visible, S.hidden, SIDE, SIDE)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.hidden, SIDE, SIDE)
        zeros = tl.zeros((SIDE, SIDE), tl.float32)
        positive = add_outer(zeros, low + op.x, low + op.mu, rows, row, col, S)
        store_tile(full + at.positive, S.visible, S.hidden, row, col, positive)
        negative = add_outer(zeros, low + op.v, low + op.h_statistic, chains, row, col, S)
        store_tile(full + at.negative, S.visible, S.hidden, row, col, negative)
        totals = _totals(full, at, rows, chains, row, col, S, False)
        _store_edges(full, (at.x_total, at.mu_total, at.v_total, at.h_total), totals, row, col, S)
    if tl.program_id(0) == 0:
        tl.store(full + at.counts, rows)
        tl.store(full + at.counts + 1, chains)


@triton.jit
def _update_weights(
    s: WeightedState,
    low: tl.tensor,
    op: Operands,
    full: tl.tensor,
    at: Sums,
    rows: int,
    chains: int,
    rate: tl.tensor,
    beta: tl.tensor,
    rule: tl.tuple,
    S: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = S.weight_side
    l1, l2, centered = rule
    if JOINED:
        all_rows, all_chains = tl.load(full + at.counts), tl.load(full + at.counts + 1)
    else:
        all_rows, all_chains = tl.cast(rows, tl.float32), tl.cast(chains, tl.float32)
    tiles = tile_count(S.visible, S.hidden, SIDE, SIDE)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.hidden, SIDE, SIDE)
        zeros = tl.zeros((SIDE, SIDE), tl.float32)
        x, mu, v, h = _totals(full, at, rows, chains, row, col, S, JOINED)
        x, mu = x / all_rows, mu / all_rows
        v = beta * v / all_chains + (1 - beta) * load_run(s.visible_average, S.visible, row, SIDE)
        h = beta * h / all_chains + (1 - beta) * load_run(s.hidden_average, S.hidden, col, SIDE)
        _store_edges(full, (at.x_mean, at.mu_mean, at.v_mean, at.h_mean), (x, mu, v, h), row, col, S)
        if is_finite(tl.sum(mu)):  # a row with a NaN spoils every hidden unit, so all tiles agree
            if JOINED:
                fresh = load_tile(full + at.negative, S.visible, S.hidden, row, col, SIDE, SIDE)
            else:
                fresh = add_outer(zeros, low + op.v, low + op.h_statistic, chains, row, col, S)
            average = load_tile(s.weight_average, S.visible, S.hidden, row, col, SIDE, SIDE)
            average = beta / all_chains * fresh + (1 - beta) * average
            store_tile(s.weight_average, S.visible, S.hidden, row, col, average)
            if JOINED:
                gradient = load_tile(full + at.positive, S.visible, S.hidden, row, col, SIDE, SIDE) - all_rows * average
            else:  # starting the second product from the first keeps one accumulator live, not two
                gradient = add_outer(-all_rows * average, low + op.x, low + op.mu, rows, row, col, S)

            visible_centre = centered * load_run(s.data_mean, S.visible, row, SIDE)[:, None]
            hidden_centre = centered * mu[None, :]
            gradient = gradient / all_rows - visible_centre * (mu - h)[None, :] - (x - v)[:, None] * hidden_centre
            old = load_tile(s.weight, S.visible, S.hidden, row, col, SIDE, SIDE)
            moved = old + rate * (gradient - l2 * old)
            new = trimmed(moved - tl.clamp(moved, -rate * l1, rate * l1), S.visible, S.hidden, row, col)
            across, down = tl.sum((new - old) * hidden_centre, 1), tl.sum((new - old) * visible_centre, 0)
            tl.debug_barrier()  # the old weights may have been loaded in more than one layout
            store_tile(s.weight, S.visible, S.hidden, row, col, new)
            store_tile(low + op.weight, S.visible, S.padded_hidden, row, col, new)
            store_part(full + at.visible_corrections, col // SIDE, S.padded_visible, row, across)
            store_part(full + at.hidden_corrections, row // SIDE, S.padded_hidden, col, down)


@triton.jit
def _update_bias(
    bias: tl.tensor,
    average: tl.tensor,
    positive: tl.tensor,
    negative: tl.tensor,
    corrections: tl.tensor,
    rate: tl.tensor,
    first: tl.tensor,
    S: tl.constexpr,
    VISIBLE: tl.constexpr,
) -> None:
    UNITS: tl.constexpr = S.visible if VISIBLE else S.hidden
    WIDTH: tl.constexpr = S.padded_visible if VISIBLE else S.padded_hidden
    PARTS: tl.constexpr = ((S.hidden if VISIBLE else S.visible) + S.weight_side - 1) // S.weight_side
    for start in range(first * RUN, UNITS, tl.num_programs(0) * RUN):
        new_average = load_run(negative, UNITS, start, RUN)
        move = rate * (load_run(positive, UNITS, start, RUN) - new_average)
        move -= column_sums(corrections, PARTS, WIDTH, start, RUN)
        store_run(bias, UNITS, start, load_run(bias, UNITS, start, RUN) + move)
        store_run(average, UNITS, start, new_average)


@triton.jit(
    do_not_specialize=[
        *("data_rows", "order_rows", "chains", "steps", "sweeps", "first_chain", "sampled_hidden"),
        *("members", "only_step", "only_part"),
    ],
    do_not_specialize_on_alignment=["order", "rates", "betas"],
)
def weighted_kernel(
    data: tl.tensor,
    order: tl.tensor,
    rates: tl.tensor,
    betas: tl.tensor,
    s: WeightedState,
    applied: tl.tensor,
    low: tl.tensor,
    op: Operands,
    full: tl.tensor,
    at: Sums,
    data_rows: tl.int64,
    order_rows: tl.int64,
    chains: tl.int32,
    steps: tl.int32,
    sweeps: tl.int32,
    first_chain: tl.int32,
    sampled_hidden: tl.int32,
    rule: tl.tuple,
    S: tl.constexpr,
    counters: tl.tensor,
    members: tl.int32,
    only_step: tl.int32,
    only_part: tl.int32,
    PHASE: tl.constexpr,
) -> None:
    FUSED: tl.constexpr = PHASE == ALL_PHASES
    team, seed, first_draw = team_of(members), tl.load(s.rng), tl.load(s.rng + 1)
    if FUSED or PHASE == STAGE:
        copy_matrix(s.weight, S.hidden, low + op.weight, S.padded_hidden, S.visible)
        copy_matrix(s.chains, S.hidden, low + op.h, S.padded_hidden, chains)
        _gather(data, data_rows, order, batch_bounds(0, steps, order_rows)[1], low + op.x, full + at.x_parts, S)
        grid_barrier(counters, PHASE)
    # Without disable_licm, every phase's addresses are hoisted out of this loop and spill.
    for step in tl.range(only_step, steps if FUSED else only_step + 1, disable_licm=True):
        rows, rate = batch_bounds(step, steps, order_rows)[1], tl.load(rates + step)
        if FUSED or PHASE == DATA:
            _data_pass(s, low, op, full, at, rows, S)
        for sweep in tl.range(only_part, sweeps if FUSED else only_part + 1, disable_licm=True):
            draw, last = first_draw + 2 * (tl.cast(step, tl.int64) * sweeps + sweep), sweeps == sweep + 1
            if FUSED or PHASE == DOWN:
                down = Stream(seed, draw, first_chain)
                _half_sweep(s, low, op, full, at, chains, team, down, last, sampled_hidden, S, True)
                team_barrier(counters, team, PHASE)
            if FUSED or PHASE == UP:
                up = Stream(seed, draw + 1, first_chain)
                _half_sweep(s, low, op, full, at, chains, team, up, last, sampled_hidden, S, False)
                if not last:
                    team_barrier(counters, team, PHASE)
        grid_barrier(counters, PHASE)
        if PHASE == STATISTICS:
            _statistics(low, op, full, at, rows, chains, S)
        if FUSED or (PHASE == WEIGHTS or PHASE == JOINED_WEIGHTS):  # noqa: SIM109 (Triton has no `in`)
            beta = tl.load(betas + step)
            _update_weights(s, low, op, full, at, rows, chains, rate, beta, rule, S, PHASE == JOINED_WEIGHTS)
            grid_barrier(counters, PHASE)
        if FUSED or PHASE == BIASES:
            sound = is_finite(tl.load(full + at.mu_mean))
            if sound:
                means, fix = (full + at.x_mean, full + at.v_mean), full + at.visible_corrections
                _update_bias(s.visible_bias, s.visible_average, means[0], means[1], fix, rate, from_the_end(), S, True)
                means, fix = (full + at.mu_mean, full + at.h_mean), full + at.hidden_corrections
                first = (from_the_end() + tl.num_programs(0) // 2) % tl.num_programs(0)
                _update_bias(s.hidden_bias, s.hidden_average, means[0], means[1], fix, rate, first, S, False)
            if tl.program_id(0) == 0:
                tl.store(applied + step, sound.to(tl.uint8))
            if step + 1 < steps:
                start, next_rows = batch_bounds(step + 1, steps, order_rows)
                _gather(data, data_rows, order + start, next_rows, low + op.x, full + at.x_parts, S)
            grid_barrier(counters, PHASE)
    if FUSED or PHASE == FINISH:
        copy_matrix(low + op.h, S.padded_hidden, s.chains, S.hidden, chains)
        if tl.program_id(0) == 0:
            tl.debug_barrier()  # every warp has read the old draw number
            tl.store(s.rng + 1, first_draw + 2 * steps.to(tl.int64) * sweeps)


@lru_cache(maxsize=256)
def _layouts(shape: Shape, rows: int, chains: int, joined: bool) -> tuple[Layout, Layout]:
    v, h = shape.padded_visible, shape.padded_hidden
    row_blocks, chain_blocks = triton.cdiv(rows, shape.tile_rows), triton.cdiv(chains, shape.tile_rows)
    parts = (row_blocks * v, row_blocks * h, chain_blocks * v, chain_blocks * h)
    corrections = (triton.cdiv(h, shape.weight_side) * v, triton.cdiv(v, shape.weight_side) * h)
    products = [shape.visible * shape.hidden * joined] * 2
    return (
        lay_out(Operands(shape.visible * h, rows * v, rows * h, chains * v, chains * h, chains * h)),
        lay_out(Sums(*parts, *corrections, v, h, v, h, 2, v, h, v, h, *products)),
    )


def weighted_updates(
    data: Tensor,
    order: Tensor,
    rates: Tensor,
    betas: Tensor,
    state: WeightedState,
    rule: UpdateRule,
    first_chain: int,
    all_reduce: AllReduce | None,
    highest: bool,
    plan: Plan,
) -> Tensor:
    """See reference.weighted.weighted_updates."""
    steps, chains, device = rates.shape[0], state.chains.shape[0], data.device
    shape = shape_of(*state.weight.shape, plan.tiles)
    operands, sums = _layouts(shape, -(-order.shape[0] // steps), chains, all_reduce is not None)
    low = torch.empty(operands.size, dtype=operand_type(torch.float16, highest), device=device)
    full = (torch.empty if all_reduce is None else torch.zeros)(sums.size, dtype=torch.float32, device=device)
    applied = torch.empty(steps, dtype=torch.bool, device=device)

    def phases() -> Iterator[Phase]:
        yield Phase(STAGE.value)
        for step in range(steps):
            yield Phase(DATA.value, step)
            for sweep in range(rule.sweeps):
                yield from (Phase(DOWN.value, step, sweep), Phase(UP.value, step, sweep))
            if all_reduce is None:
                yield Phase(WEIGHTS.value, step)
            else:
                yield Phase(STATISTICS.value, step, then=lambda: all_reduce(full[sums.offsets.counts :]))
                yield Phase(JOINED_WEIGHTS.value, step)
            yield Phase(BIASES.value, step)
        yield Phase(FINISH.value)

    tensors = (
        as_numbers(data),
        order,
        rates,
        betas,
        state._replace(chains=as_numbers(state.chains)),
        as_numbers(applied),
    )
    scratch = (low, operands.offsets, full, sums.offsets)
    counts = (data.shape[0], order.shape[0], chains, steps, rule.sweeps, first_chain, int(rule.sampled_hidden))
    arguments = (*tensors, *scratch, *counts, (float(rule.l1), float(rule.l2), float(rule.centered)), shape)
    run(weighted_kernel, plan, device, arguments, phases(), may_fuse=all_reduce is None)
    return applied
