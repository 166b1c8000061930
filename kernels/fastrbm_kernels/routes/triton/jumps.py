"""A round of jumps in one launch: the scouts' sweeps, the proposals, and the test of each."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrbm_kernels import state
from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.triton.jump_phases import Workspace, accept, anchor_fields, propose, toss_coins, weigh
from fastrbm_kernels.routes.triton.launch import Launcher, Layout
from fastrbm_kernels.routes.triton.plan import Plan
from fastrbm_kernels.routes.triton.sampling import Stream, half_sweep
from fastrbm_kernels.routes.triton.schedule import begin, finish_phase, team_of
from fastrbm_kernels.routes.triton.tiles import Matrix, copy_matrix, floats
from fastrbm_kernels.state import Parameters

# With scouts, their half-sweeps are the ticks before these phases. Their first draw is made with the operands.
FIELDS, PROPOSE, WEIGH, ACCEPT = map(tl.constexpr, range(4))
SCOUT_DRAWS = tl.constexpr(2 * state.SCOUT_SWEEPS)


class Offsets(NamedTuple):
    """The arrays of a Workspace."""

    weight: int
    anchors: int
    scout_states: int
    high_fields: int
    low_fields: int
    normalisers: int
    states: int
    tests: int
    visible_terms: int
    likeness: int


@triton.jit
def _workspace(scratch: tl.tensor, at: Offsets, given: int, scouts: int, chains: int, S: tl.constexpr) -> Workspace:
    VISIBLE: tl.constexpr = S.padded_visible
    HIDDEN: tl.constexpr = S.padded_hidden
    anchors = given + scouts
    return Workspace(
        weight=Matrix(scratch + at.weight, S.visible, HIDDEN),
        anchors=Matrix(scratch + at.anchors, anchors, VISIBLE),
        scouts=Matrix(scratch + at.anchors + tl.cast(given, tl.int64) * VISIBLE, scouts, VISIBLE),
        scout_states=Matrix(scratch + at.scout_states, scouts, HIDDEN),
        high_fields=Matrix(scratch + at.high_fields, anchors, HIDDEN),
        low_fields=Matrix(scratch + at.low_fields, anchors, HIDDEN),
        normalisers=Matrix(floats(scratch, at.normalisers), tl.cdiv(HIDDEN, S.tile_units), anchors),
        states=Matrix(scratch + at.states, 2 * chains, HIDDEN),
        proposed=Matrix(scratch + at.states + tl.cast(chains, tl.int64) * HIDDEN, chains, HIDDEN),
        tests=floats(scratch, at.tests),
        visible_terms=Matrix(floats(scratch, at.visible_terms), tl.cdiv(VISIBLE, S.tile_units), 2 * chains),
        likeness=Matrix(floats(scratch, at.likeness), 2 * chains, anchors),
    )


@triton.jit(
    do_not_specialize=[
        *("hidden", "anchors", "rng", "given", "scouts", "chains", "first_chain"),
        *("members", "patience", "first_tick", "end_tick"),
    ]
)
def jumps_kernel(
    model: Parameters,
    hidden: tl.tensor,
    anchors: tl.tensor,
    rng: tl.tensor,
    accepted: tl.tensor,
    given: tl.int32,
    scouts: tl.int32,
    chains: tl.int32,
    first_chain: tl.int32,
    scratch: tl.tensor,
    at: Offsets,
    members: tl.int32,
    patience: tl.int64,
    first_tick: tl.int64,
    end_tick: tl.int64,
    S: tl.constexpr,
) -> None:
    """The last phase draws nothing, so it is the one that advances the draw number."""
    launch = begin(scratch, members, patience, first_tick, end_tick)
    scout_draws = tl.where(scouts > 0, SCOUT_DRAWS, 0)
    for tick in tl.range(first_tick, end_tick, disable_licm=True):
        phase = tick - tl.maximum(scout_draws, 1)
        work = _workspace(scratch, at, given, scouts, chains, S)
        if phase < FIELDS:
            stream = Stream(tl.load(rng), tl.load(rng + 1) + tick, first_chain=tl.cast(0, tl.int32))
            team = team_of(members)
            if tick == 0:
                copy_matrix(Matrix(model.weight, S.visible, S.hidden), work.weight)
                copy_matrix(Matrix(anchors, given, S.visible), Matrix(work.anchors.start, given, S.padded_visible))
                copy_matrix(Matrix(hidden, chains, S.hidden), Matrix(work.states.start, chains, S.padded_hidden))
                toss_coins(work.scout_states, stream, S)
            elif tick % 2 == 1:
                bias = model.visible_bias
                half_sweep(work.scout_states, work.weight, bias, work.scouts, team, stream, None, None, None, S, True)
            else:
                bias = model.hidden_bias
                half_sweep(work.scouts, work.weight, bias, work.scout_states, team, stream, None, None, None, S, False)
        elif phase == FIELDS:
            anchor_fields(model, work, S)
        elif phase == PROPOSE:
            propose(model, work, Stream(tl.load(rng), tl.load(rng + 1) + scout_draws, first_chain), S)
        elif phase == WEIGH:
            weigh(model, work, S)
        else:
            accept(work, Matrix(hidden, chains, S.hidden), accepted)
            if tl.program_id(0) == 0:
                tl.atomic_add(rng + 1, scout_draws.to(tl.int64) + 2, sem="relaxed", scope="gpu")
        finish_phase(launch, tick, team_only=phase < FIELDS - 1, TMA=S.tma)


class ModeJumps:
    """See reference.jumps.mode_jumps."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.launcher = Launcher(jumps_kernel, job, plan, torch.float16, changed=())
        self.layout = lru_cache(maxsize=16)(self._layout)

    def _layout(self, anchors: int, scouts: int, chains: int) -> Layout:
        shape = self.launcher.shape
        operand = self.launcher.operand_type.itemsize
        visible, hidden = shape.padded_visible, shape.padded_hidden
        sizes = Offsets(
            weight=operand * shape.visible * hidden,
            anchors=operand * anchors * visible,
            scout_states=operand * scouts * hidden,
            high_fields=operand * anchors * hidden,
            low_fields=operand * anchors * hidden,
            normalisers=4 * triton.cdiv(hidden, shape.tile_units) * anchors,
            states=operand * 2 * chains * hidden,
            tests=4 * chains,
            visible_terms=4 * triton.cdiv(visible, shape.tile_units) * 2 * chains,
            likeness=4 * 2 * chains * anchors,
        )
        return self.launcher.lay_out(sizes)

    def __call__(
        self,
        hidden: Tensor,
        anchors: Tensor,
        parameters: Parameters,
        rng: Tensor,
        scouts: int = 0,
        given: None = None,
        first_chain: int = 0,
    ) -> Tensor:
        launcher = self.launcher
        chains, rows = hidden.shape[0], anchors.shape[0]
        accepted = torch.empty(chains, dtype=torch.bool, device=launcher.device)
        arguments = (hidden, anchors.contiguous(), rng, accepted, rows, scouts, chains, first_chain)
        call = launcher.call(parameters, arguments, self.layout(rows + scouts, scouts, chains))
        ticks = (SCOUT_DRAWS.value if scouts else 1) + ACCEPT.value + 1
        launcher.run(call, launcher.patience(rows + scouts + 2 * chains, products=ticks), first_tick=0, end_tick=ticks)
        return accepted
