"""How the programs of a launch keep in step.

A call is a sequence of phases, numbered by ticks. Tick 0 stages the operands, and then each step has the same phases.
A launch runs any range of ticks, with a barrier between one and the next, which needs a cooperative launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton import plan

STAGE = tl.constexpr(-1)
MOST_PROGRAMS = tl.constexpr(plan.MOST_PROGRAMS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Scratch memory begins with the gate, the grid's counter and the teams' counters, each on a 128-byte line.
_LINE_WORDS = tl.constexpr(16)
CONTROL_BYTES = 128 * (1 + plan.MOST_PROGRAMS)
# Scratch memory comes unwritten, and zeroing the counters from the host would cost a launch. So program 0 zeroes them
# and then puts this word in the gate, until all have seen it. As no launch leaves it behind, none finds it there early,
# on any stream or in any replay of a graph. It is made of NaNs that no arithmetic gives.
_OPEN = tl.constexpr(0x7FD5_7FA3_7FC9_7FB7)
# A counter's upper half counts rounds, and the arrivals of one round add up to exactly this.
_ROUND = tl.constexpr(2**32)


class Team(NamedTuple):
    """This program's place among those that share blocks of rows. Spare programs get no blocks."""

    first_block: tl.tensor
    count: tl.tensor
    member: tl.tensor
    members: tl.tensor


class Launch(NamedTuple):
    """`patience` is how often a program may poll at one barrier before it gives up."""

    control: tl.tensor
    members: tl.tensor
    patience: tl.tensor
    first_tick: tl.tensor
    end_tick: tl.tensor


@triton.jit
def team_of(members: tl.tensor) -> Team:
    index = tl.program_id(0) // members
    count = tl.num_programs(0) // members
    return Team(tl.where(index < count, index, 2**30), count, tl.program_id(0) % members, members)


@triton.jit
def from_the_end() -> tl.tensor:
    """Side jobs count programs backwards, which gives them to those with the fewest tiles."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def step_and_phase(tick: int, phases: int) -> tuple[tl.tensor, tl.tensor]:
    index = tl.maximum(tl.cast(tick, tl.int64) - 1, 0)
    return (index // phases).to(tl.int32), tl.where(tick == 0, STAGE, (index % phases).to(tl.int32))


@triton.jit
def begin(scratch: tl.tensor, members: int, patience: int, first_tick: int, end_tick: int) -> Launch:
    control = scratch.to(tl.pointer_type(tl.int64))
    if (tl.program_id(0) == 0) & (end_tick - first_tick > 1):
        tl.store(control + (1 + tl.arange(0, MOST_PROGRAMS)) * _LINE_WORDS, 0)
        tl.debug_barrier()
        tl.atomic_xchg(control, _OPEN, sem="release", scope="gpu")
    return Launch(control, members, patience, first_tick, end_tick)


@triton.jit
def _poll(word: tl.tensor, seen: tl.tensor, mask: int, wanted: tl.tensor, patience: tl.tensor) -> None:
    """Traps in the end, so that a program that never comes gives a CUDA error and not a hang."""
    polls_left = patience
    while ((seen & mask) != wanted) & (polls_left > 0):
        seen = tl.atomic_add(word, 0, sem="acquire", scope="gpu")
        polls_left -= 1
    if (seen & mask) != wanted:
        tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _order_tma(TMA: tl.constexpr) -> None:
    """Barriers order ordinary loads and stores. The copy engine's loads need this too."""
    if TMA and not INTERPRETED:
        tl.inline_asm_elementwise("fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def finish_phase(launch: Launch, tick: int, team_only: tl.tensor, TMA: tl.constexpr) -> None:
    """Waits for the grid, or for the team where the next phase reads only the team's own rows."""
    if tick + 1 < launch.end_tick:
        is_first = launch.first_tick == tick
        whole_grid = is_first | (team_only == 0)
        team = team_of(launch.members)
        _order_tma(TMA)
        tl.debug_barrier()  # one thread does a scalar atomic, and this ties the other threads' stores to it
        if is_first:
            _poll(launch.control, tl.cast(0, tl.int64), -1, _OPEN, launch.patience)
        if whole_grid | ((team.first_block < team.count) & (team.members > 1)):
            counter = launch.control + tl.where(whole_grid, 1, 2 + team.first_block) * _LINE_WORDS
            others = tl.where(whole_grid, tl.num_programs(0), team.members).to(tl.int64) - 1
            leads = tl.where(whole_grid, tl.program_id(0), team.member) == 0
            share = tl.where(leads, _ROUND - others, 1)
            before = tl.atomic_add(counter, share, sem="acq_rel", scope="gpu")
            _poll(counter, before + share, -_ROUND, (before & -_ROUND) + _ROUND, launch.patience)
        if is_first & (tl.program_id(0) == 0):
            tl.atomic_xchg(launch.control, 0, sem="relaxed", scope="gpu")
        tl.debug_barrier()
        _order_tma(TMA)
