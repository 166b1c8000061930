"""Block-Gibbs sweeps in one launch: plain, clamped, or tempered with the log-weights summed on the device."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.triton.launch import Launcher, Layout
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.sampling import Rung, half_sweep, mixed_half_sweep, reserve_draws, stream_of
from fastrbm_kernels.routes.triton.schedule import STAGE, Team, begin, finish_phase, step_and_phase, team_of
from fastrbm_kernels.routes.triton.tiles import (
    RUN,
    STRIP_ROWS,
    Matrix,
    column_sums,
    copy_matrix,
    copy_strip,
    store_run,
)
from fastrbm_kernels.state import Parameters, Tempering

# The phases of a sweep. One more tick after the last sweep writes the results.
UP, DOWN, PHASES = map(tl.constexpr, range(3))


class ChainState(NamedTuple):
    visible: Tensor
    hidden: Tensor
    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor


class Offsets(NamedTuple):
    first_draw: int
    weight: int
    visible: int
    hidden: int
    log_weight_parts: int


@triton.jit
def _operands(scratch: tl.tensor, at: Offsets, chains: int, S: tl.constexpr) -> tuple[Matrix, Matrix, Matrix]:
    return (
        Matrix(scratch + at.weight, S.visible, S.padded_hidden),
        Matrix(scratch + at.visible, chains, S.padded_visible),
        Matrix(scratch + at.hidden, chains, S.padded_hidden),
    )


@triton.jit
def _log_weight_parts(scratch: tl.tensor, at: Offsets, members: int, chains: int) -> Matrix:
    return Matrix((scratch + at.log_weight_parts).to(tl.pointer_type(tl.float64)), members, chains)


@triton.jit
def _clear(parts: Matrix) -> None:
    length = tl.cast(parts.height, tl.int64) * parts.width
    for start in range(tl.program_id(0).to(tl.int64) * RUN, length, tl.num_programs(0) * RUN):
        store_run(parts.start, length, start, tl.zeros((RUN,), tl.float64))


@triton.jit
def _write_results(
    state: ChainState,
    visible: Matrix,
    hidden: Matrix,
    clamped: tl.tensor,
    parts: Matrix,
    log_weights: tl.tensor,
    team: Team,
    S: tl.constexpr,
) -> None:
    """Each team writes its own chains. Clamped entries are never written, so they keep all their digits."""
    chains = visible.height
    for block in tl.range(team.first_block, tl.cdiv(chains, S.tile_rows), team.count, disable_licm=True):
        first_row = block * S.tile_rows
        own_row = first_row + team.member * STRIP_ROWS
        for row in tl.range(own_row, first_row + S.tile_rows, team.members * STRIP_ROWS, disable_licm=True):
            copy_strip(visible, Matrix(state.visible, chains, S.visible), row, kept=clamped)
            copy_strip(hidden, Matrix(state.hidden, chains, S.hidden), row, kept=None)
            if log_weights is not None:
                store_run(log_weights, chains, row, column_sums(parts, row, STRIP_ROWS))


@triton.jit(
    do_not_specialize=[
        *("rng", "temperatures", "base_bias", "sweep_stride", "chain_stride", "clamped", "chains", "sweeps"),
        *("first_chain", "members", "patience", "first_tick", "end_tick"),
    ]
)
def gibbs_kernel(
    state: ChainState,
    rng: tl.tensor,
    temperatures: tl.tensor,
    base_bias: tl.tensor,
    sweep_stride: tl.int64,
    chain_stride: tl.int64,
    log_weights: tl.tensor,
    clamped: tl.tensor,
    chains: tl.int32,
    sweeps: tl.int32,
    first_chain: tl.int32,
    layout: tl.tensor,
    scratch: tl.tensor,
    at: Offsets,
    members: tl.int32,
    patience: tl.int64,
    first_tick: tl.int64,
    end_tick: tl.int64,
    S: tl.constexpr,
) -> None:
    launch = begin(scratch, members, patience, first_tick, end_tick)
    for tick in tl.range(first_tick, end_tick, disable_licm=True):
        sweep, phase = step_and_phase(tick, PHASES)
        weight, visible, hidden = _operands(scratch, at, chains, S)
        parts = _log_weight_parts(scratch, at, members, chains)
        team = team_of(members)
        if phase == STAGE:
            reserve_draws(rng, scratch + at.first_draw, 2 * sweeps.to(tl.int64))
            copy_matrix(Matrix(state.weight, S.visible, S.hidden), weight)
            copy_matrix(Matrix(state.visible, chains, S.visible), visible)
            if log_weights is not None:
                _clear(parts)
        elif sweep == sweeps:
            _write_results(state, visible, hidden, clamped, parts, log_weights, team, S)
        else:
            stream = stream_of(rng, scratch + at.first_draw, tick - 1, first_chain)
            if log_weights is None:
                rung = None
            else:
                now = temperatures + sweep * sweep_stride
                rung = Rung(now, now + sweep_stride, chain_stride, base_bias, parts)
            if phase == UP:
                bias = state.hidden_bias
                half_sweep(visible, weight, bias, hidden, team, stream, rung, None, statistics=None, S=S, DOWN=False)
            elif layout is not None:
                mixed_half_sweep(
                    hidden, weight, state.visible_bias, visible, team, stream, rung, clamped, None, layout, S
                )
            else:
                bias = state.visible_bias
                half_sweep(hidden, weight, bias, visible, team, stream, rung, clamped, statistics=None, S=S, DOWN=True)
        finish_phase(launch, tick, team_only=phase != STAGE, TMA=S.tma)


class GibbsSweeps:
    """See reference.gibbs.gibbs_sweeps."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.tempered = job.tempered
        self.launcher = Launcher(gibbs_kernel, job, plan, torch.float16, changed=("visible", "hidden"))
        self.layout = lru_cache(maxsize=16)(self._layout)

    def _layout(self, chains: int) -> Layout:
        shape = self.launcher.shape
        operand = self.launcher.operand_type.itemsize
        sizes = Offsets(
            first_draw=8,
            weight=operand * shape.visible * shape.padded_hidden,
            visible=operand * chains * shape.padded_visible,
            hidden=operand * chains * shape.padded_hidden,
            log_weight_parts=8 * self.launcher.plan.members * chains * self.tempered,
        )
        return self.launcher.lay_out(sizes)

    def __call__(
        self,
        visible: Tensor,
        hidden: Tensor,
        parameters: Parameters,
        rng: Tensor,
        sweeps: int,
        tempering: Tempering | None = None,
        clamped: Tensor | None = None,
        first_chain: int = 0,
    ) -> Tensor:
        launcher = self.launcher
        chains = visible.shape[0]
        log_weights = torch.empty(chains * self.tempered, dtype=torch.float64, device=launcher.device)
        ladder: tuple = (None, None, 0, 0, None)
        if tempering is not None:
            ladder = (*tempering, *tempering.inverse_temperatures.stride(), log_weights)
        arguments = (rng, *ladder, clamped, chains, sweeps, first_chain, launcher.column_layout)
        call = launcher.call(ChainState(visible, hidden, *parameters), arguments, self.layout(chains))
        launcher.run(call, launcher.patience(chains, products=1), first_tick=0, end_tick=2 + 2 * sweeps)
        return log_weights
