"""Many adaptive steps in one launch: three passes, the gradient, the step's two sums and the update."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels import state
from fastrbm_kernels.routes.triton.adaptive_phases import (
    BIAS_GAIN,
    Columns,
    Side,
    Workspace,
    error_pass,
    first_pass,
    gather,
    gradients,
    join_gradients,
    line_search,
    update,
    write_uncentred,
)
from fastrbm_kernels.routes.triton.schedule import (
    STAGE,
    Team,
    begin,
    finish_phase,
    from_the_end,
    step_and_phase,
    team_of,
)
from fastrbm_kernels.routes.triton.tiles import (
    Batches,
    Matrix,
    batch_rows,
    batch_start,
    copy_matrix,
    floats,
    is_finite,
    sum_of_shares,
)
from fastrbm_kernels.state import AdaptiveState, Passes

STEP_FRACTION = tl.constexpr(state.STEP_FRACTION)
LONGEST_MOVE = tl.constexpr(state.LONGEST_MOVE)
MOST_MOMENTUM = tl.constexpr(state.MOST_MOMENTUM)
MOMENTUM_ROWS = tl.constexpr(state.MOMENTUM_ROWS)
LOG_ERROR = tl.constexpr(state.LOG_ERROR)
LOG_STEPS = tl.constexpr(state.LOG_STEPS)
LOG_NUMERATORS = tl.constexpr(state.LOG_NUMERATORS)
LOG_DENOMINATORS = tl.constexpr(state.LOG_DENOMINATORS)
LOG_WIDTH = tl.constexpr(state.LOG_WIDTH)


class Phases(NamedTuple):
    """The number of each phase within a step, or None for one that the step lacks."""

    up: int | None
    down: int | None
    up_again: int
    gradient: int
    join: int | None
    search: int | None
    update: int


class Settings(NamedTuple):
    up_positive_slope: float
    up_negative_slope: float
    down_positive_slope: float
    down_negative_slope: float
    constant_step: float
    target_scale: float


class Offsets(NamedTuple):
    """The arrays of a Workspace. x0 is the batch, y0 its hidden units or targets, and x1 and y1 the later passes."""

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
    visible_parts: int
    hidden_parts: int
    y0_parts: int
    weight_squares: int
    bias_squares: int
    up_numerator: int  # ranks add these four together after the line search
    down_numerator: int
    up_denominator: int
    down_denominator: int
    error: int  # and all from here on after the gradient
    all_rows: int
    visible_total: int
    hidden_total: int
    y0_total: int
    up_wide_gradient: int
    down_wide_gradient: int


class Terms(NamedTuple):
    """Each is a pair, (up, down)."""

    steps: tl.tuple
    numerators: tl.tuple
    denominators: tl.tuple


@triton.jit
def _workspace(
    model: AdaptiveState,
    settings: Settings,
    scratch: tl.tensor,
    at: Offsets,
    rows: int,
    S: tl.constexpr,
    F: tl.constexpr,
) -> Workspace:
    """Each phase makes its own, so that no address takes up a register outside the phases that use it."""
    VISIBLE: tl.constexpr = S.padded_visible
    HIDDEN: tl.constexpr = S.padded_hidden
    blocks = tl.cdiv(rows, S.tile_rows)
    x0 = Matrix(scratch + at.x0, rows, VISIBLE)
    x1 = Matrix(scratch + at.x1, rows, VISIBLE)
    y0 = Matrix(scratch + at.y0, rows, HIDDEN)
    up = Side(
        inputs=x1 if F.tied else x0,
        targets=y0,
        outputs=Matrix(scratch + at.y1, rows, HIDDEN),
        delta=Matrix(scratch + at.hidden_delta, rows, HIDDEN),
        residual=Matrix(scratch + at.hidden_residual, rows, HIDDEN),
        gradient=Matrix(scratch + at.up_gradient, S.visible, HIDDEN),
        wide_gradient=Matrix(floats(scratch, at.up_wide_gradient), S.visible, HIDDEN),
        delta_sums=Columns(Matrix(floats(scratch, at.hidden_parts), blocks, HIDDEN), floats(scratch, at.hidden_total)),
        numerator=floats(scratch, at.up_numerator),
        denominator=floats(scratch, at.up_denominator),
        bias=model.hidden_bias,
        velocity=model.hidden_velocity,
        mean=model.hidden_mean,
        positive_slope=settings.up_positive_slope,
        negative_slope=settings.up_negative_slope,
    )
    down = Side(
        inputs=y0,
        targets=x0,
        outputs=x1,
        delta=Matrix(scratch + at.visible_delta, rows, VISIBLE),
        residual=Matrix(scratch + at.visible_residual, rows, VISIBLE),
        gradient=Matrix(scratch + (at.down_gradient if F.published else at.up_gradient), S.visible, HIDDEN),
        wide_gradient=Matrix(floats(scratch, at.down_wide_gradient), S.visible, HIDDEN),
        delta_sums=Columns(
            Matrix(floats(scratch, at.visible_parts), blocks, VISIBLE), floats(scratch, at.visible_total)
        ),
        numerator=floats(scratch, at.down_numerator),
        denominator=floats(scratch, at.down_denominator),
        bias=model.visible_bias,
        velocity=model.visible_velocity,
        mean=model.visible_mean,
        positive_slope=settings.down_positive_slope,
        negative_slope=settings.down_negative_slope,
    )
    return Workspace(
        weight=Matrix(scratch + at.weight, S.visible, HIDDEN),
        up=up,
        down=down,
        hidden_sums=Columns(Matrix(floats(scratch, at.y0_parts), blocks, HIDDEN), floats(scratch, at.y0_total)),
        all_rows=floats(scratch, at.all_rows),
        error=floats(scratch, at.error),
        weight_squares=floats(scratch, at.weight_squares),
        bias_squares=floats(scratch, at.bias_squares),
    )


@triton.jit
def _run_pass(phase: tl.tensor, work: Workspace, team: Team, S: tl.constexpr, F: tl.constexpr, P: tl.constexpr) -> None:
    if F.tied and phase == P.up:
        first_pass(work, team, S)
    elif F.tied and phase == P.down:
        error_pass(work, team, S, F, DOWN=True)
    else:
        error_pass(work, team, S, F, DOWN=False)


@triton.jit
def _measure_gradient(phase: tl.tensor, work: Workspace, S: tl.constexpr, F: tl.constexpr, P: tl.constexpr) -> None:
    if F.distributed and phase == P.join:
        join_gradients(work, S, F)
    elif not F.constant and phase == P.search:
        line_search(work.up, tl.program_id(0), S, F, DOWN=False)
        if F.tied:
            line_search(work.down, from_the_end(), S, F, DOWN=True)
    else:
        gradients(work, S, F)


@triton.jit
def _ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return tl.where(denominator > 0, numerator, 0.0) / tl.where(denominator > 0, denominator, 1.0)


@triton.jit
def _published_terms(work: Workspace, F: tl.constexpr) -> Terms:
    up_numerator = sum_of_shares(work.up.numerator)
    up_denominator = sum_of_shares(work.up.denominator)
    down_numerator = sum_of_shares(work.down.numerator) if F.tied else up_numerator
    down_denominator = sum_of_shares(work.down.denominator) if F.tied else up_denominator
    steps = (_ratio(up_numerator, up_denominator), _ratio(down_numerator, down_denominator))
    return Terms(steps, (up_numerator, down_numerator), (up_denominator, down_denominator))


@triton.jit
def _stable_terms(work: Workspace, settings: Settings, F: tl.constexpr) -> Terms:
    rows = tl.load(work.all_rows)
    weight_squares = sum_of_shares(work.weight_squares)
    numerator = (weight_squares + BIAS_GAIN * sum_of_shares(work.bias_squares)) / rows
    if F.constant:
        denominator = 0.0
        step = settings.constant_step
    else:
        denominator = sum_of_shares(work.up.denominator)
        if F.tied:
            denominator += sum_of_shares(work.down.denominator)
        denominator /= rows * rows
        step = STEP_FRACTION * _ratio(numerator, denominator)
    length = tl.sqrt(weight_squares) / rows
    step = tl.where(step * length > LONGEST_MOVE, _ratio(LONGEST_MOVE, length), step)
    return Terms((step, step), (numerator, numerator), (denominator, denominator))


@triton.jit
def _terms(work: Workspace, settings: Settings, F: tl.constexpr) -> Terms:
    """Every program works out the same values."""
    return _published_terms(work, F) if F.published else _stable_terms(work, settings, F)


@triton.jit
def _store_pair(place: tl.tensor, pair: tl.tuple) -> None:
    tl.store(place, pair[0])
    tl.store(place + 1, pair[1])


@triton.jit
def _take_step(
    model: AdaptiveState,
    work: Workspace,
    settings: Settings,
    cooldown: tl.tensor,
    log_row: tl.tensor,
    S: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Finite values can overflow the step's sums before they do the error. Either refuses the step and logs NaN."""
    rows = tl.load(work.all_rows)
    error = sum_of_shares(work.error) / (rows * (S.visible if F.tied else S.hidden))
    terms = _terms(work, settings, F)
    sound = is_finite(error)
    for side in tl.static_range(2):
        sound &= is_finite(terms.steps[side]) & is_finite(terms.numerators[side]) & is_finite(terms.denominators[side])
    up_step = terms.steps[0] * cooldown
    down_step = terms.steps[1] * cooldown
    if tl.program_id(0) == 0:
        tl.store(log_row + LOG_ERROR, tl.where(sound, error, float("nan")))
        _store_pair(log_row + LOG_STEPS, (up_step, down_step))
        _store_pair(log_row + LOG_NUMERATORS, terms.numerators)
        _store_pair(log_row + LOG_DENOMINATORS, terms.denominators)
    if sound:
        per_sum = 1.0 if F.published else 1.0 / rows
        momentum = tl.where(rows > 1, tl.minimum(MOST_MOMENTUM, rows / (rows + MOMENTUM_ROWS)), 0.0)
        update(model, work, up_step * per_sum, down_step * per_sum, momentum, rows, S, F)


@triton.jit
def _write_passes(passes: Passes, work: Workspace, settings: Settings, S: tl.constexpr, F: tl.constexpr) -> None:
    write_uncentred(work.up.targets, work.up.mean, passes.hidden, S.hidden)
    write_uncentred(work.down.outputs, work.down.mean, passes.reconstruction, S.visible)
    write_uncentred(work.up.outputs, work.up.mean, passes.second_hidden, S.hidden)
    if tl.program_id(0) == 0:
        terms = _terms(work, settings, F)
        _store_pair(passes.numerators, terms.numerators)
        _store_pair(passes.denominators, terms.denominators)


@triton.jit(
    do_not_specialize=[
        *("data", "targets", "order", "cooldown", "data_rows", "least_rows", "longer_batches", "steps"),
        *("members", "patience", "first_tick", "end_tick"),
    ]
)
def adaptive_kernel(
    model: AdaptiveState,
    data: tl.tensor,
    targets: tl.tensor,
    order: tl.tensor,
    cooldown: tl.tensor,
    result: tl.tensor,
    data_rows: tl.int64,
    least_rows: tl.int32,
    longer_batches: tl.int32,
    steps: tl.int32,
    settings: Settings,
    scratch: tl.tensor,
    at: Offsets,
    members: tl.int32,
    patience: tl.int64,
    first_tick: tl.int64,
    end_tick: tl.int64,
    S: tl.constexpr,
    F: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """`result` is the log, or for a kernel that does not update, the Passes. That one has no order or cooldown."""
    launch = begin(scratch, members, patience, first_tick, end_tick)
    batches = Batches(least_rows, longer_batches)
    for tick in tl.range(first_tick, end_tick, disable_licm=True):
        step, phase = step_and_phase(tick, P.update + 1)
        rows = batch_rows(batches, step)
        if phase == STAGE:
            work = _workspace(model, settings, scratch, at, rows, S, F)
            copy_matrix(Matrix(model.weight, S.visible, S.hidden), work.weight)
        elif phase < P.gradient:
            _run_pass(phase, _workspace(model, settings, scratch, at, rows, S, F), team_of(members), S, F, P)
        elif phase < P.update:
            _measure_gradient(phase, _workspace(model, settings, scratch, at, rows, S, F), S, F, P)
        else:
            work = _workspace(model, settings, scratch, at, rows, S, F)
            if F.updates:
                log_row = result + step.to(tl.int64) * LOG_WIDTH
                _take_step(model, work, settings, tl.load(cooldown + step), log_row, S, F)
            else:
                _write_passes(result, work, settings, S, F)
        next_step = tl.where(phase == STAGE, 0, step + 1)
        if ((phase == STAGE) | (phase == P.update)) & (next_step < steps):
            work = _workspace(model, settings, scratch, at, batch_rows(batches, next_step), S, F)
            batch = order + batch_start(batches, next_step) if F.updates else None
            inputs = Matrix(data, data_rows, S.visible)
            gather(inputs, batch, model.scale, model.visible_mean, work.down.targets, PER_COLUMN=True)
            if not F.tied:
                outputs = Matrix(targets, data_rows, S.hidden)
                gather(outputs, batch, settings.target_scale, model.hidden_mean, work.up.targets, PER_COLUMN=False)
        finish_phase(launch, tick, team_only=(phase != STAGE) & (phase < P.up_again), TMA=S.tma)
