"""Many updates of a Bernoulli RBM from weighted persistent chains, in one launch."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.triton.launch import Join, Launcher, Layout, sums_between
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.sampling import Statistics, half_sweep, mixed_half_sweep, reserve_draws, stream_of
from fastrbm_kernels.routes.triton.schedule import STAGE, begin, finish_phase, step_and_phase, team_of
from fastrbm_kernels.routes.triton.tiles import Batches, Matrix, batch_rows, batch_start, copy_matrix, floats
from fastrbm_kernels.routes.triton.weighted_phases import (
    Layer,
    Settings,
    Workspace,
    data_pass,
    gather,
    store_statistics,
    update_biases,
    update_weights,
)
from fastrbm_kernels.state import AllReduce, UpdateRule, WeightedState


class Offsets(NamedTuple):
    """The arrays of a Workspace."""

    first_draw: int
    weight: int
    hidden_states: int
    x: int
    mu: int
    v: int
    h: int
    x_parts: int
    mu_parts: int
    v_parts: int
    h_parts: int
    x_mean: int
    mu_mean: int
    v_mean: int
    h_mean: int
    visible_corrections: int
    hidden_corrections: int
    counts: int  # ranks add together all from here on
    x_total: int
    mu_total: int
    v_total: int
    h_total: int
    positive: int
    negative: int


@triton.jit
def _layer(
    scratch: tl.tensor, values: int, parts: int, total: int, mean: int, rows: int, width: int, S: tl.constexpr
) -> Layer:
    return Layer(
        Matrix(scratch + values, rows, width),
        Matrix(floats(scratch, parts), tl.cdiv(rows, S.tile_rows), width),
        floats(scratch, total),
        floats(scratch, mean),
    )


@triton.jit
def _workspace(scratch: tl.tensor, at: Offsets, rows: int, chains: int, S: tl.constexpr) -> Workspace:
    """Each phase makes its own, so that no address takes up a register outside the phases that use it."""
    return Workspace(
        Matrix(scratch + at.weight, S.visible, S.padded_hidden),
        Matrix(scratch + at.hidden_states, chains, S.padded_hidden),
        _layer(scratch, at.x, at.x_parts, at.x_total, at.x_mean, rows, S.padded_visible, S),
        _layer(scratch, at.mu, at.mu_parts, at.mu_total, at.mu_mean, rows, S.padded_hidden, S),
        _layer(scratch, at.v, at.v_parts, at.v_total, at.v_mean, chains, S.padded_visible, S),
        _layer(scratch, at.h, at.h_parts, at.h_total, at.h_mean, chains, S.padded_hidden, S),
        Matrix(floats(scratch, at.visible_corrections), tl.cdiv(S.hidden, S.weight_cols), S.padded_visible),
        Matrix(floats(scratch, at.hidden_corrections), tl.cdiv(S.visible, S.weight_rows), S.padded_hidden),
        floats(scratch, at.counts),
        Matrix(floats(scratch, at.positive), S.visible, S.hidden),
        Matrix(floats(scratch, at.negative), S.visible, S.hidden),
    )


@triton.jit(
    do_not_specialize=[
        *("data", "order", "rates", "betas", "data_rows", "least_rows", "longer_batches", "steps", "chains", "sweeps"),
        *("first_chain", "sampled_hidden", "members", "patience", "first_tick", "end_tick"),
    ]
)
def weighted_kernel(
    state: WeightedState,
    data: tl.tensor,
    order: tl.tensor,
    rates: tl.tensor,
    betas: tl.tensor,
    applied: tl.tensor,
    data_rows: tl.int64,
    least_rows: tl.int32,
    longer_batches: tl.int32,
    steps: tl.int32,
    chains: tl.int32,
    sweeps: tl.int32,
    first_chain: tl.int32,
    sampled_hidden: tl.int32,
    settings: Settings,
    layout: tl.tensor,
    scratch: tl.tensor,
    at: Offsets,
    members: tl.int32,
    patience: tl.int64,
    first_tick: tl.int64,
    end_tick: tl.int64,
    S: tl.constexpr,
    DISTRIBUTED: tl.constexpr,
) -> None:
    """An update's phases are its half-sweeps, on several ranks the statistics, then the weights and the biases."""
    launch = begin(scratch, members, patience, first_tick, end_tick)
    batches = Batches(least_rows, longer_batches)
    half_sweeps = 2 * sweeps
    weights_phase = half_sweeps + (1 if DISTRIBUTED else 0)
    for tick in tl.range(first_tick, end_tick, disable_licm=True):
        step, phase = step_and_phase(tick, weights_phase + 2)
        rows = batch_rows(batches, step)
        if phase == STAGE:
            work = _workspace(scratch, at, rows, chains, S)
            reserve_draws(state.rng, scratch + at.first_draw, steps.to(tl.int64) * half_sweeps)
            copy_matrix(Matrix(state.weight, S.visible, S.hidden), work.weight)
            copy_matrix(Matrix(state.chains, chains, S.hidden), work.hidden_states)
        if phase == 0:
            data_pass(state, _workspace(scratch, at, rows, chains, S), S)
        if (phase != STAGE) & (phase < half_sweeps):
            work = _workspace(scratch, at, rows, chains, S)
            stream = stream_of(state.rng, scratch + at.first_draw, step.to(tl.int64) * half_sweeps + phase, first_chain)
            in_last_sweep = phase >= half_sweeps - 2
            if layout is not None and phase % 2 == 0:
                mixed_half_sweep(
                    hidden=work.hidden_states,
                    weight=work.weight,
                    bias=state.visible_bias,
                    states=work.v.matrix,
                    team=team_of(members),
                    stream=stream,
                    rung=None,
                    clamped=None,
                    statistics=Statistics(in_last_sweep, True, work.v.matrix, work.v.parts),
                    layout=layout,
                    S=S,
                )
            elif layout is None and phase % 2 == 0:
                half_sweep(
                    source=work.hidden_states,
                    weight=work.weight,
                    bias=state.visible_bias,
                    states=work.v.matrix,
                    team=team_of(members),
                    stream=stream,
                    rung=None,
                    clamped=None,
                    statistics=Statistics(in_last_sweep, True, work.v.matrix, work.v.parts),
                    S=S,
                    DOWN=True,
                )
            else:
                half_sweep(
                    source=work.v.matrix,
                    weight=work.weight,
                    bias=state.hidden_bias,
                    states=work.hidden_states,
                    team=team_of(members),
                    stream=stream,
                    rung=None,
                    clamped=None,
                    statistics=Statistics(in_last_sweep, sampled_hidden != 0, work.h.matrix, work.h.parts),
                    S=S,
                    DOWN=False,
                )
        if DISTRIBUTED and phase == half_sweeps:
            store_statistics(_workspace(scratch, at, rows, chains, S), S)
        if phase == weights_phase:
            work = _workspace(scratch, at, rows, chains, S)
            update_weights(state, work, tl.load(rates + step), tl.load(betas + step), settings, S, JOINED=DISTRIBUTED)
        if phase == weights_phase + 1:
            work = _workspace(scratch, at, rows, chains, S)
            sound = update_biases(state, work, tl.load(rates + step), S)
            if tl.program_id(0) == 0:
                tl.store(applied + step, sound)
            if step + 1 == steps:
                copy_matrix(work.hidden_states, Matrix(state.chains, chains, S.hidden))
        next_step = tl.where(phase == STAGE, 0, step + 1)
        if ((phase == STAGE) | (phase == weights_phase + 1)) & (next_step < steps):
            work = _workspace(scratch, at, batch_rows(batches, next_step), chains, S)
            inputs = Matrix(data, data_rows, S.visible if layout is None else S.columns)
            gather(inputs, order + batch_start(batches, next_step), work.x, layout, S)
        finish_phase(launch, tick, team_only=(phase != STAGE) & (phase < half_sweeps - 1), TMA=S.tma)


class WeightedUpdates:
    """See reference.weighted.weighted_updates."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.distributed = job.distributed
        changed = [name for name in WeightedState._fields if name != "data_mean"]
        self.launcher = Launcher(weighted_kernel, job, plan, torch.float16, changed, constants=(job.distributed,))
        self.layout = lru_cache(maxsize=16)(self._layout)

    def _layout(self, rows: int, chains: int) -> Layout:
        shape = self.launcher.shape
        operand = self.launcher.operand_type.itemsize
        visible, hidden = shape.padded_visible, shape.padded_hidden
        row_blocks = triton.cdiv(rows, shape.tile_rows)
        chain_blocks = triton.cdiv(chains, shape.tile_rows)
        product = 4 * shape.visible * shape.hidden * self.distributed
        sizes = Offsets(
            first_draw=8,
            weight=operand * shape.visible * hidden,
            hidden_states=operand * chains * hidden,
            x=operand * rows * visible,
            mu=operand * rows * hidden,
            v=operand * chains * visible,
            h=operand * chains * hidden,
            x_parts=4 * row_blocks * visible,
            mu_parts=4 * row_blocks * hidden,
            v_parts=4 * chain_blocks * visible,
            h_parts=4 * chain_blocks * hidden,
            x_mean=4 * visible,
            mu_mean=4 * hidden,
            v_mean=4 * visible,
            h_mean=4 * hidden,
            visible_corrections=4 * triton.cdiv(shape.hidden, shape.weight_cols) * visible,
            hidden_corrections=4 * triton.cdiv(shape.visible, shape.weight_rows) * hidden,
            counts=4 * 2,
            x_total=4 * visible,
            mu_total=4 * hidden,
            v_total=4 * visible,
            h_total=4 * hidden,
            positive=product,
            negative=product,
        )
        return self.launcher.lay_out(sizes)

    def __call__(
        self,
        data: Tensor,
        order: Tensor,
        rates: Tensor,
        betas: Tensor,
        state: WeightedState,
        rule: UpdateRule,
        first_chain: int = 0,
        all_reduce: AllReduce | None = None,
    ) -> Tensor:
        launcher = self.launcher
        steps = rates.shape[0]
        chains = state.chains.shape[0]
        least_rows, longer_batches = divmod(order.shape[0], steps)
        rows = least_rows + (longer_batches > 0)
        applied = torch.empty(steps, dtype=torch.bool, device=launcher.device)
        arguments = (
            *(data, order, rates, betas, applied),
            *(data.shape[0], least_rows, longer_batches, steps, chains, rule.sweeps, first_chain),
            int(rule.sampled_hidden),
            Settings(float(rule.l1), float(rule.l2), float(rule.centered)),
            launcher.column_layout,
        )
        call = launcher.call(state, arguments, self.layout(rows, chains))
        half_sweeps = 2 * rule.sweeps
        phases = half_sweeps + 2 + self.distributed
        # A program in no team waits for all of an update's sweeps at one barrier.
        patience = launcher.patience(max(rows, chains), products=half_sweeps + 1)
        if all_reduce is None:
            launcher.run(call, patience, first_tick=0, end_tick=1 + steps * phases)
        else:
            joins = [Join(phase=half_sweeps, sums=sums_between(call, call.offsets.counts))]
            launcher.run_on_ranks(call, patience, steps, phases, joins, all_reduce)
        return applied
