"""Block-Gibbs sweeps in one launch: plain, clamped, or tempered with the log-weights summed on the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels.routes.triton.launch import Phase, as_numbers, lay_out, operand_type, run, shape_of
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.tiles import (
    ALL_PHASES,
    RUN,
    STRIP_ROWS,
    Team,
    copy_matrix,
    grid_barrier,
    load_run,
    load_tile,
    project,
    store_run,
    store_tile,
    team_barrier,
    team_of,
    trimmed,
    uniforms,
)
from fastrbm_kernels.state import Parameters, Tempering

STAGE, UP, DOWN, FINISH = (tl.constexpr(number) for number in range(4))


class Operands(NamedTuple):
    weight: int
    visible: int
    hidden: int


class Stream(NamedTuple):
    """Where one half-sweep draws from."""

    seed: tl.tensor
    draw: tl.tensor
    first_chain: tl.tensor


@triton.jit
def sample_tile(probabilities: tl.tensor, stream: Stream, row: int, col: int) -> tl.tensor:
    ROWS: tl.constexpr = probabilities.shape[0]
    COLS: tl.constexpr = probabilities.shape[1]
    return tl.where(
        uniforms(stream.seed, stream.draw, stream.first_chain + row, col, ROWS, COLS) < probabilities, 1.0, 0.0
    )


@triton.jit
def _half_sweep(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    chains: int,
    team: Team,
    stream: Stream,
    ladder: tl.tuple,
    base_bias: tl.tensor,
    clamped: tl.tensor,
    log_weights: tl.tensor,
    S: tl.constexpr,
    GOING_DOWN: tl.constexpr,
) -> None:
    UNITS: tl.constexpr = S.visible if GOING_DOWN else S.hidden
    WIDTH: tl.constexpr = S.padded_visible if GOING_DOWN else S.padded_hidden
    for block in range(team.first_block, tl.cdiv(chains, S.tile_rows), team.count):
        row = block * S.tile_rows
        for col in tl.range(team.member * S.tile_units, WIDTH, team.members * S.tile_units, disable_licm=True):
            own_bias = load_run(bias, UNITS, col, S.tile_units)[None, :]
            field = project(source, weight, chains, row, col, S, GOING_DOWN) + own_bias
            logits = field
            if log_weights is not None:
                chain = row + tl.arange(0, S.tile_rows)
                temperatures, sweep_stride, chain_stride = ladder
                temperatures += chain.to(tl.int64) * chain_stride
                now = tl.load(temperatures, chain < chains, 0)
                change = tl.load(temperatures + sweep_stride, chain < chains, 0) - now
                if GOING_DOWN:
                    base = load_run(base_bias, UNITS, col, S.tile_units)[None, :]
                    field -= base
                    logits = base + now[:, None] * field
                else:
                    logits = now[:, None] * field
            drawn = sample_tile(tl.sigmoid(logits), stream, row, col)
            if clamped is not None:
                fixed = load_tile(clamped, chains, UNITS, row, col, S.tile_rows, S.tile_units) != 0
                given = load_tile(states, chains, WIDTH, row, col, S.tile_rows, S.tile_units)
                drawn = tl.where(fixed, given.to(tl.float32), drawn)
            drawn = trimmed(drawn, chains, UNITS, row, col)
            store_tile(states, chains, WIDTH, row, col, drawn)
            if log_weights is not None:
                # The log-ratio of model to base is h.bh, from the way up, plus v.field, from the way down.
                gain = change * tl.sum(drawn * (field if GOING_DOWN else own_bias), 1)
                mine = log_weights + tl.cast(team.member, tl.int64) * chains
                so_far = load_run(mine, chains, row, S.tile_rows)
                tl.debug_barrier()  # several warps hold each sum, and the next tile reads it again
                store_run(mine, chains, row, so_far + gain.to(tl.float64))
                tl.debug_barrier()


@triton.jit
def _write_back(states: tl.tensor, visible: tl.tensor, clamped: tl.tensor, chains: int, S: tl.constexpr) -> None:
    """Clamped entries keep the caller's own values, not their rounded copies."""
    for row in range(tl.program_id(0) * STRIP_ROWS, chains, tl.num_programs(0) * STRIP_ROWS):
        for col in range(0, S.visible, RUN):
            fixed = load_tile(clamped, chains, S.visible, row, col, STRIP_ROWS, RUN) != 0
            given = load_tile(visible, chains, S.visible, row, col, STRIP_ROWS, RUN).to(tl.float32)
            drawn = load_tile(states, chains, S.padded_visible, row, col, STRIP_ROWS, RUN).to(tl.float32)
            store_tile(visible, chains, S.visible, row, col, tl.where(fixed, given, drawn))


@triton.jit(
    do_not_specialize=[
        "chains",
        "sweeps",
        "first_chain",
        "sweep_stride",
        "chain_stride",
        "members",
        "only_step",
        "only_part",
    ],
    do_not_specialize_on_alignment=["temperatures"],
)
def gibbs_kernel(
    visible: tl.tensor,
    hidden: tl.tensor,
    model: Parameters,
    rng: tl.tensor,
    temperatures: tl.tensor,
    base_bias: tl.tensor,
    clamped: tl.tensor,
    log_weights: tl.tensor,
    scratch: tl.tensor,
    at: Operands,
    chains: tl.int32,
    sweeps: tl.int32,
    first_chain: tl.int32,
    sweep_stride: tl.int64,
    chain_stride: tl.int64,
    S: tl.constexpr,
    counters: tl.tensor,
    members: tl.int32,
    only_step: tl.int32,
    only_part: tl.int32,
    PHASE: tl.constexpr,
) -> None:
    FUSED: tl.constexpr = PHASE == ALL_PHASES
    weight, v, h = scratch + at.weight, scratch + at.visible, scratch + at.hidden
    team, seed, first_draw = team_of(members), tl.load(rng), tl.load(rng + 1)
    if FUSED or PHASE == STAGE:
        copy_matrix(model.weight, S.hidden, weight, S.padded_hidden, S.visible)
        copy_matrix(visible, S.visible, v, S.padded_visible, chains)
        grid_barrier(counters, PHASE)
    # Without disable_licm, the addresses of both halves are hoisted out of this loop and spill.
    for sweep in tl.range(only_step, sweeps if FUSED else only_step + 1, disable_licm=True):
        draw = first_draw + 2 * tl.cast(sweep, tl.int64)
        if log_weights is not None:
            ladder = (temperatures + sweep * sweep_stride, sweep_stride, chain_stride)
        else:
            ladder = (sweep_stride, sweep_stride, chain_stride)
        if FUSED or PHASE == UP:
            up = Stream(seed, draw, first_chain)
            _half_sweep(v, weight, model.hidden_bias, h, chains, team, up, ladder, None, None, log_weights, S, False)
            team_barrier(counters, team, PHASE)
        if FUSED or PHASE == DOWN:
            down, bias = Stream(seed, draw + 1, first_chain), model.visible_bias
            _half_sweep(h, weight, bias, v, chains, team, down, ladder, base_bias, clamped, log_weights, S, True)
            team_barrier(counters, team, PHASE)
    if FUSED or PHASE == FINISH:
        grid_barrier(counters, PHASE)
        copy_matrix(h, S.padded_hidden, hidden, S.hidden, chains)
        if clamped is None:
            copy_matrix(v, S.padded_visible, visible, S.visible, chains)
        else:
            _write_back(v, visible, clamped, chains, S)
        if tl.program_id(0) == 0:
            tl.debug_barrier()  # every warp has read the old draw number
            tl.store(rng + 1, first_draw + 2 * sweeps.to(tl.int64))


def gibbs_sweeps(
    visible: Tensor,
    hidden: Tensor,
    parameters: Parameters,
    rng: Tensor,
    sweeps: int,
    tempering: Tempering | None,
    clamped: Tensor | None,
    first_chain: int,
    highest: bool,
    plan: Plan,
) -> Tensor:
    """See reference.gibbs.gibbs_sweeps."""
    chains, device = visible.shape[0], visible.device
    shape = shape_of(visible.shape[1], hidden.shape[1], plan.tiles)
    layout = lay_out(
        Operands(shape.visible * shape.padded_hidden, chains * shape.padded_visible, chains * shape.padded_hidden)
    )
    scratch = torch.empty(layout.size, dtype=operand_type(torch.float16, highest), device=device)
    temperatures, base_bias, log_weights, strides = None, None, None, (0, 0)
    if tempering is not None:
        temperatures, base_bias = tempering
        strides = (temperatures.stride(0), temperatures.stride(1))
        log_weights = torch.zeros(plan.members, chains, dtype=torch.float64, device=device)

    def phases() -> Iterator[Phase]:
        yield Phase(STAGE.value)
        for sweep in range(sweeps):
            yield from (Phase(UP.value, sweep), Phase(DOWN.value, sweep))
        yield Phase(FINISH.value)

    mask = None if clamped is None else as_numbers(clamped)
    tensors = (as_numbers(visible), as_numbers(hidden), parameters, rng, temperatures, base_bias, mask, log_weights)
    sizes = (chains, sweeps, first_chain, *strides, shape)
    run(gibbs_kernel, plan, device, (*tensors, scratch, layout.offsets, *sizes), phases())
    return torch.empty(0, dtype=torch.float64, device=device) if log_weights is None else log_weights.sum(0)
