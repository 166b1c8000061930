"""Many adaptive steps in one launch: three passes, the gradient, the step's two sums and the update."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels import state
from fastrbm_kernels.routes.triton.adaptive_phases import (
    BIAS_GAIN,
    Side,
    Variant,
    error_pass,
    first_pass,
    gather,
    gradients,
    line_search,
    total_columns,
    update,
)
from fastrbm_kernels.routes.triton.launch import Layout, Phase, Shape, as_numbers, lay_out, operand_type, run, shape_of
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.tiles import (
    ALL_PHASES,
    MOST_PROGRAMS,
    batch_bounds,
    copy_matrix,
    from_the_end,
    grid_barrier,
    is_finite,
    sum_over_programs,
    team_barrier,
    team_of,
)
from fastrbm_kernels.state import AdaptiveState, AllReduce, Passes, Rule

# On several ranks, PARTIAL_GRADIENT, an all-reduce and JOINED_GRADIENT take the place of GRADIENT.
STAGE, UP, DOWN, UP_AGAIN, GRADIENT, PARTIAL_GRADIENT, JOINED_GRADIENT, SEARCH, UPDATE = map(tl.constexpr, range(9))

STEP_FRACTION, LONGEST_MOVE = tl.constexpr(state.STEP_FRACTION), tl.constexpr(state.LONGEST_MOVE)
MOST_MOMENTUM, MOMENTUM_ROWS = tl.constexpr(state.MOST_MOMENTUM), tl.constexpr(state.MOMENTUM_ROWS)
LOG_WIDTH = tl.constexpr(state.LOG_WIDTH)


class Operands(NamedTuple):
    weight: int
    up_gradient: int
    down_gradient: int
    x0: int
    x1: int
    visible_delta: int
    visible_residual: int
    y0: int
    y1: int
    hidden_delta: int
    hidden_residual: int


class Sums(NamedTuple):
    # Column sums of each block of rows.
    visible_parts: int
    hidden_parts: int
    y0_parts: int
    # One slot for each program.
    weight_squares: int
    bias_squares: int
    up_numerator: int  # ranks add these four together after the line search
    down_numerator: int
    up_denominator: int
    down_denominator: int
    error: int  # and all from here on after the gradient
    rows: int
    visible_total: int
    hidden_total: int
    y0_total: int
    up_gradient: int
    down_gradient: int


@triton.jit
def _sides(
    s: AdaptiveState, low: tl.tensor, op: Operands, full: tl.tensor, at: Sums, slopes: tl.tuple, V: tl.constexpr
) -> tuple[Side, Side]:
    x0, x1, y0 = low + op.x0, low + op.x1, low + op.y0
    up = Side(
        x1 if V.tied else x0, y0, low + op.y1, low + op.hidden_delta, low + op.hidden_residual,
        low + op.up_gradient, full + at.up_gradient, full + at.hidden_parts, full + at.hidden_total,
        s.hidden_bias, s.hidden_velocity, s.hidden_mean, slopes[0], slopes[1],
    )  # fmt: skip
    down = Side(
        y0, x0, x1, low + op.visible_delta, low + op.visible_residual,
        low + (op.down_gradient if V.published else op.up_gradient), full + at.down_gradient,
        full + at.visible_parts, full + at.visible_total,
        s.visible_bias, s.visible_velocity, s.visible_mean, slopes[2], slopes[3],
    )  # fmt: skip
    return up, down


@triton.jit
def _gather_batch(
    data: tl.tensor,
    targets: tl.tensor,
    target_scale: tl.tensor,
    data_rows: int,
    order: tl.tensor,
    bounds: tl.tuple,
    s: AdaptiveState,
    low: tl.tensor,
    op: Operands,
    S: tl.constexpr,
) -> None:
    start, rows = bounds
    gather(
        data, data_rows, order + start, rows, s.scale, s.visible_mean, low + op.x0, S.visible, S.padded_visible, True
    )
    if targets is not None:
        gather(
            targets,
            data_rows,
            order + start,
            rows,
            target_scale,
            s.hidden_mean,
            low + op.y0,
            S.hidden,
            S.padded_hidden,
            False,
        )


@triton.jit
def _ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return tl.where(denominator > 0, numerator, 0.0) / tl.where(denominator > 0, denominator, 1.0)


@triton.jit
def _step_sizes(full: tl.tensor, at: Sums, rows: tl.tensor, constant: tl.tensor, V: tl.constexpr) -> tuple:
    """Steps, numerators and denominators, each as (up, down). Every program works out the same values."""
    up_denominator = sum_over_programs(full + at.up_denominator)
    down_denominator = sum_over_programs(full + at.down_denominator) if V.tied else up_denominator
    if V.published:
        up_numerator = sum_over_programs(full + at.up_numerator)
        down_numerator = sum_over_programs(full + at.down_numerator) if V.tied else up_numerator
        up_step, down_step = _ratio(up_numerator, up_denominator), _ratio(down_numerator, down_denominator)
        terms = (up_step, down_step, up_numerator, down_numerator, up_denominator, down_denominator)
    else:
        weight_squares = sum_over_programs(full + at.weight_squares)
        numerator = (weight_squares + BIAS_GAIN * sum_over_programs(full + at.bias_squares)) / rows
        denominator = (up_denominator + down_denominator if V.tied else up_denominator) / (rows * rows)
        denominator = tl.where(constant > 0, 0.0, denominator)  # the constant rule never fills those slots
        step = tl.where(constant > 0, constant, STEP_FRACTION * _ratio(numerator, denominator))
        length = tl.sqrt(weight_squares) / rows
        step = tl.where(step * length > LONGEST_MOVE, _ratio(LONGEST_MOVE, length), step)
        terms = (step, step, numerator, numerator, denominator, denominator)
    return terms


@triton.jit(
    do_not_specialize=["data_rows", "order_rows", "steps", "members", "only_step", "only_part"],
    do_not_specialize_on_alignment=["order", "cooldown"],
)
def adaptive_kernel(
    data: tl.tensor,
    targets: tl.tensor,
    target_scale: tl.float32,
    order: tl.tensor,
    cooldown: tl.tensor,
    s: AdaptiveState,
    log: tl.tensor,
    low: tl.tensor,
    op: Operands,
    full: tl.tensor,
    at: Sums,
    data_rows: tl.int64,
    order_rows: tl.int64,
    steps: tl.int32,
    slopes: tl.tuple,
    constant: tl.float32,
    S: tl.constexpr,
    V: tl.constexpr,
    counters: tl.tensor,
    members: tl.int32,
    only_step: tl.int32,
    only_part: tl.int32,
    PHASE: tl.constexpr,
) -> None:
    FUSED: tl.constexpr = PHASE == ALL_PHASES
    me, team, weight = tl.program_id(0), team_of(members), low + op.weight
    up, down = _sides(s, low, op, full, at, slopes, V)
    if FUSED or PHASE == STAGE:
        copy_matrix(s.weight, S.hidden, weight, S.padded_hidden, S.visible)
        _gather_batch(data, targets, target_scale, data_rows, order, batch_bounds(0, steps, order_rows), s, low, op, S)
        grid_barrier(counters, PHASE)
    # Without disable_licm, every phase's addresses are hoisted out of this loop and spill.
    for step in tl.range(only_step, steps if FUSED else only_step + 1, disable_licm=True):
        rows = batch_bounds(step, steps, order_rows)[1]
        if V.tied and (FUSED or PHASE == UP):
            first_pass(up, down.targets, weight, full + at.y0_parts, rows, team, S)
            team_barrier(counters, team, PHASE)
        if V.tied and (FUSED or PHASE == DOWN):
            tl.store(full + at.error + me, error_pass(down, weight, rows, team, S, V, True))
            team_barrier(counters, team, PHASE)
        if FUSED or PHASE == UP_AGAIN:
            hidden_error = error_pass(up, weight, rows, team, S, V, False)
            if not V.tied:
                tl.store(full + at.error + me, hidden_error)
            if me == 0:
                tl.store(full + at.rows, rows)
            grid_barrier(counters, PHASE)
        if FUSED or (PHASE >= GRADIENT and PHASE <= JOINED_GRADIENT):
            joined: tl.constexpr = PHASE == JOINED_GRADIENT
            tl.store(full + at.weight_squares + me, gradients(up, down, rows, S, V, PHASE == PARTIAL_GRADIENT, joined))
            squares = total_columns(up.delta_parts, up.delta_total, rows, 0, S.padded_hidden, S, joined)
            if V.tied:
                squares += total_columns(down.delta_parts, down.delta_total, rows, 1, S.padded_visible, S, joined)
                total_columns(full + at.y0_parts, full + at.y0_total, rows, 2, S.padded_hidden, S, joined)
            tl.store(full + at.bias_squares + me, squares)
            grid_barrier(counters, PHASE)
        if FUSED or PHASE == SEARCH:  # noqa: SIM102 (the outer test is resolved at compile time)
            if constant == 0:
                numerator, denominator = line_search(up, rows, me, S, V, False)
                tl.store(full + at.up_numerator + me, numerator)
                tl.store(full + at.up_denominator + me, denominator)
                if V.tied:
                    numerator, denominator = line_search(down, rows, from_the_end(), S, V, True)
                    tl.store(full + at.down_numerator + me, numerator)
                    tl.store(full + at.down_denominator + me, denominator)
                grid_barrier(counters, PHASE)
        if FUSED or PHASE == UPDATE:
            all_rows, factor = tl.load(full + at.rows), tl.load(cooldown + step)
            error = sum_over_programs(full + at.error) / (all_rows * (S.visible if V.tied else S.hidden))
            terms = _step_sizes(full, at, all_rows, constant, V)
            if me == 0:
                entry = log + tl.cast(step, tl.int64) * LOG_WIDTH
                tl.store(entry, error)
                for term in tl.static_range(6):
                    tl.store(entry + 1 + term, terms[term] * factor if term < 2 else terms[term])
            if V.updates:
                if is_finite(error):
                    per_sum = factor if V.published else factor / all_rows
                    momentum = tl.where(
                        all_rows > 1, tl.minimum(MOST_MOMENTUM, all_rows / (all_rows + MOMENTUM_ROWS)), 0.0
                    )
                    up_step, down_step = terms[0] * per_sum, terms[1] * per_sum
                    update(s, up, down, weight, full + at.y0_total, up_step, down_step, momentum, all_rows, S, V)
                if step + 1 < steps:
                    _gather_batch(
                        data,
                        targets,
                        target_scale,
                        data_rows,
                        order,
                        batch_bounds(step + 1, steps, order_rows),
                        s,
                        low,
                        op,
                        S,
                    )
                grid_barrier(counters, PHASE)


@lru_cache(maxsize=256)
def _layouts(shape: Shape, variant: Variant, rows: int, joined: bool) -> tuple[Layout, Layout]:
    v, h, blocks = shape.padded_visible, shape.padded_hidden, triton.cdiv(rows, shape.tile_rows)
    weight, published = shape.visible * h, variant.published
    second = weight * (published and variant.tied)
    visible = (rows * v, rows * v * variant.tied, rows * v * variant.tied, rows * v * published)
    hidden = (rows * h, rows * h * (not variant.updates), rows * h, rows * h * published)
    slots = [MOST_PROGRAMS.value] * (Sums._fields.index("rows") - Sums._fields.index("weight_squares"))
    return (
        lay_out(Operands(weight, weight, second, *visible, *hidden)),
        lay_out(Sums._make([blocks * v, blocks * h, blocks * h, *slots, 1, v, h, h, weight * joined, second * joined])),
    )


def _fold(slots: Tensor) -> None:
    """Moves each sum to its first slot, since ranks may run different numbers of programs."""
    slots = slots.view(-1, MOST_PROGRAMS.value)
    slots[:, 0] = slots.sum(1)
    slots[:, 1:] = 0


def _launch(
    data: Tensor,
    targets: Tensor | None,
    order: Tensor,
    cooldown: Tensor,
    model: AdaptiveState,
    rule: Rule,
    all_reduce: AllReduce | None,
    highest: bool,
    plan: Plan,
    updates: bool,
) -> tuple[Tensor, Tensor, Operands]:
    steps, device, shape = cooldown.shape[0], data.device, shape_of(*model.weight.shape, plan.tiles)
    variant = Variant(published=rule.name == "published", tied=targets is None, updates=updates)
    operands, sums = _layouts(shape, variant, -(-order.shape[0] // steps), all_reduce is not None)
    low = torch.empty(operands.size, dtype=operand_type(torch.bfloat16, highest), device=device)
    full = (torch.empty if all_reduce is None else torch.zeros)(sums.size, dtype=torch.float32, device=device)
    log, at = torch.empty(steps, state.LOG_WIDTH, dtype=torch.float32, device=device), sums.offsets

    def join(start: int, slots_end: int, end: int) -> None:
        if all_reduce is not None:
            _fold(full[start:slots_end])
            all_reduce(full[start:end])

    def phases() -> Iterator[Phase]:
        yield Phase(STAGE.value)
        for step in range(steps):
            yield from (Phase(number.value, step) for number in ((UP, DOWN, UP_AGAIN) if variant.tied else (UP_AGAIN,)))
            if all_reduce is None:
                yield Phase(GRADIENT.value, step)
            else:
                yield Phase(PARTIAL_GRADIENT.value, step, then=lambda: join(at.error, at.rows, sums.size))
                yield Phase(JOINED_GRADIENT.value, step)
            if rule.name != "constant":
                yield Phase(SEARCH.value, step, then=lambda: join(at.up_numerator, at.error, at.error))
            yield Phase(UPDATE.value, step)

    slopes = tuple(map(float, (*(rule.slopes if variant.tied else rule.output_slopes), *rule.output_slopes)))
    constant = float(rule.constant_step) if rule.name == "constant" else 0.0
    supervision = (None if targets is None else as_numbers(targets), float(rule.target_scale))
    tensors = (as_numbers(data), *supervision, order, cooldown, model, log)
    arguments = (
        *tensors,
        low,
        operands.offsets,
        full,
        at,
        data.shape[0],
        order.shape[0],
        steps,
        slopes,
        constant,
        shape,
        variant,
    )
    run(adaptive_kernel, plan, device, arguments, phases(), may_fuse=all_reduce is None)
    return log, low, operands.offsets


def adaptive_steps(
    data: Tensor,
    targets: Tensor | None,
    order: Tensor,
    cooldown: Tensor,
    model: AdaptiveState,
    rule: Rule,
    all_reduce: AllReduce | None,
    highest: bool,
    plan: Plan,
) -> Tensor:
    """See reference.adaptive.adaptive_steps."""
    return _launch(data, targets, order, cooldown, model, rule, all_reduce, highest, plan, updates=True)[0]


def adaptive_passes(data: Tensor, model: AdaptiveState, rule: Rule, highest: bool, plan: Plan) -> Passes:
    """See reference.adaptive.adaptive_passes."""
    order, cooldown = torch.arange(data.shape[0], device=data.device), model.weight.new_ones(1)
    log, low, at = _launch(data, None, order, cooldown, model, rule, None, highest, plan, updates=False)
    shape = shape_of(*model.weight.shape, plan.tiles)

    def uncentred(start: int, mean: Tensor, width: int) -> Tensor:
        return low.as_strided((data.shape[0], len(mean)), (width, 1), start) + mean

    return Passes(
        uncentred(at.y0, model.hidden_mean, shape.padded_hidden),
        uncentred(at.x1, model.visible_mean, shape.padded_visible),
        uncentred(at.y1, model.hidden_mean, shape.padded_hidden),
        log[0, state.LOG_NUMERATORS : state.LOG_NUMERATORS + 2].clone(),
        log[0, state.LOG_DENOMINATORS : state.LOG_DENOMINATORS + 2].clone(),
    )
