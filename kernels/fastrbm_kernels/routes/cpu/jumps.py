"""The jumps of reference/jumps.py. The hidden bias cancels between the model and the proposal."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.calls import JumpsCall
from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu import team
from fastrbm_kernels.routes.cpu.chains import (
    ONE,
    Draw,
    Group,
    Logits,
    copy_rows,
    draw,
    draw_visible,
    group_size,
    new_group,
    pack,
    plain_logits,
    send,
    send_up,
    send_values,
    unpack,
)
from fastrbm_kernels.routes.cpu.columns import Columns, log_normalisers
from fastrbm_kernels.routes.cpu.compiler import Kernel, helper, int64
from fastrbm_kernels.routes.cpu.draws import fill_uniforms
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import as_array, as_bytes, padded, reused, zeros
from fastrbm_kernels.routes.cpu.rows import Rows, read_row, rows_of
from fastrbm_kernels.routes.cpu.sums import AFRESH, BY_CHANGES, every_word, multiply_bits
from fastrbm_kernels.routes.cpu.tables import STRIP, Weights, new_table, new_weights, place_in, stage
from fastrbm_kernels.routes.cpu.team import Seat, take_task, task_of
from fastrbm_kernels.routes.cpu.vectors import (
    exp,
    first_lanes,
    full,
    largest,
    load,
    load_within,
    maximum,
    softplus,
    store,
    total,
    transpose_tile,
    where,
)
from fastrbm_kernels.state import SCOUT_SWEEPS

_NEVER = -1e30


class _Proposal(NamedTuple):
    """The anchors, then the scouts."""

    sums: np.ndarray  # (anchors, hidden), without the bias
    by_unit: np.ndarray  # those as a table, with a row for each hidden unit
    log_normalisers: np.ndarray


class _Scratch(NamedTuple):
    group: Group
    from_anchors: np.ndarray  # (chains, anchors)
    log_odds: np.ndarray  # by which each chain's jump is accepted, less the log of its uniform


class _Jumps(NamedTuple):
    hidden: np.ndarray
    anchors: Rows
    anchor_count: int
    scouts: int
    weight: np.ndarray
    tables: Weights
    visible_logits: Logits
    hidden_logits: Logits
    proposal: _Proposal
    values: np.ndarray  # this and the next two have no rows if nothing is given
    known: np.ndarray
    log_chances: np.ndarray
    stream: Draw
    accepted: np.ndarray


@helper
def _record(proposal: _Proposal, group: Group, bias: np.ndarray, first: int, count: int) -> None:
    hidden = group.hidden
    copy_rows(hidden.sums, int64(0), proposal.sums, first, count)
    for row in range(count):
        running = full(0.0)
        for column in range(0, hidden.units, LANES):
            terms = softplus(load(hidden.sums, (row, column)) + load(bias, (0, column)))
            running += where(first_lanes(hidden.units - column), terms, 0.0)
        proposal.log_normalisers[first + row] = total(running)


@helper
def _send_scouts(group: Group, tables: Weights, logits: tuple[Logits, Logits], stream: Draw, count: int) -> None:
    visible, hidden, space, noise, columns = group
    seed, first_draw, first = stream
    for row in range(count):  # sums that cancel the bias, for coin flips
        for column in range(0, hidden.units, LANES):
            store(hidden.sums, (row, column), 0.0 - load(logits[1].bias, (0, column)))
    for sweep in range(SCOUT_SWEEPS):
        draw(hidden, logits[1], first, count, Draw(seed, first_draw + 2 * sweep, first), noise)
        send(hidden, tables.down, visible.sums, space, count, sweep == 0)
        draw_visible(group, columns, logits[0], first, count, Draw(seed, first_draw + 2 * sweep + 1, first))
        send_up(group, columns, tables.up, count, sweep == 0)


@helper
def _weigh(work: _Jumps, scratch: _Scratch, columns: Columns | None, first: int, count: int, is_proposal: bool) -> None:
    """Adds the log of the model over the proposal to the log-odds, or takes that of the present states from them."""
    visible, hidden, space, _, _ = scratch.group
    from_anchors, anchors, is_given = scratch.from_anchors, work.anchor_count + work.scouts, len(work.known) > 0
    start = BY_CHANGES if is_proposal else AFRESH
    words = every_word(hidden.states)
    multiply_bits(from_anchors, count, hidden.states, hidden.summed, work.proposal.by_unit, words, ONE, start, space)
    send(hidden, work.tables.down, visible.sums, space, count, not is_proposal)
    for chain in range(count):
        of_model = full(0.0)
        if columns is not None:
            if chain % LANES == 0:
                known = work.known[first : first + count]
                log_normalisers(columns, visible.sums, work.visible_logits, chain // LANES, known)
            of_model = where(1, columns.tile[0, chain % LANES], 0.0)
        for column in range(0, visible.units, LANES):
            sums = load(visible.sums, (chain, column)) + load(work.visible_logits.bias, (0, column))
            parts = softplus(sums) if columns is None else full(0.0)
            if is_given:
                place = (first + chain, column)
                parts = where(load_within(work.known, place) != 0.0, load_within(work.values, place) * sums, parts)
            of_model += where(first_lanes(visible.units - column), parts, 0.0)

        # The log of a sum of exponentials, in two passes.
        peaks, peak, of_proposal = full(_NEVER), np.float32(0), full(0.0)
        for is_second in range(2):
            for column in range(0, anchors, LANES):
                logs = load(from_anchors, (chain, column)) - load(work.proposal.log_normalisers, column)
                if is_given:
                    logs += load_within(work.log_chances, (first + chain, column))
                logs = where(first_lanes(anchors - column), logs, _NEVER)
                if is_second:
                    of_proposal += exp(logs - peak)
                else:
                    peaks = maximum(logs, peaks)
            peak = largest(peaks)
        log_ratio = np.float64(total(of_model)) - peak - math.log(total(of_proposal))
        scratch.log_odds[chain] += log_ratio if is_proposal else -log_ratio


@helper
def _chosen_anchor(log_chances: np.ndarray, chain: int, anchors: int, uniform: float) -> int:
    if not len(log_chances):
        return min(int64(uniform * np.float32(anchors)), anchors - 1)
    running = 0.0
    for anchor in range(anchors):
        running += math.exp(log_chances[chain, anchor])
        if running >= uniform:
            return anchor
    return anchors - 1


@helper
def _jump(work: _Jumps, scratch: _Scratch, first: int, count: int) -> None:
    _, hidden, _, noise, columns = scratch.group
    seed, number, first_chain = work.stream
    number += 2 * SCOUT_SWEEPS * (work.scouts > 0)
    for chain in range(count):
        lane = chain % LANES
        if lane == 0:
            fill_uniforms(noise, seed, number, (first_chain + first + chain) // LANES, 0)
        anchor = _chosen_anchor(work.log_chances, first + chain, work.anchor_count + work.scouts, noise[lane, 0])
        copy_rows(work.proposal.sums, anchor, hidden.sums, chain, int64(1))
        scratch.log_odds[chain] = -math.log(noise[lane, 1])

    pack(work.hidden, first, count, hidden.states)
    for is_proposal in (False, True):
        if is_proposal:
            draw(hidden, work.hidden_logits, first, count, Draw(seed, number + 1, first_chain + first), noise)
        _weigh(work, scratch, columns, first, count, is_proposal)
    for chain in range(count):
        work.accepted[first + chain] = scratch.log_odds[chain] > 0
        if work.accepted[first + chain]:
            unpack(hidden.states, chain, work.hidden, first + chain)


@Kernel
def _jumps(seat: Seat, work: _Jumps, scratch: _Scratch) -> None:
    group, proposal, size, chains = scratch.group, work.proposal, len(scratch.log_odds), len(work.hidden)
    logits, anchor_groups = (work.visible_logits, work.hidden_logits), -(-work.anchor_count // size)
    while take_task(seat, -(-len(work.weight) // STRIP)):
        stage(work.weight, work.tables, task_of(seat))
    while take_task(seat, anchor_groups - (-work.scouts // size)):
        task = task_of(seat)
        if task < anchor_groups:
            first, count = task * size, min(size, work.anchor_count - task * size)
            for row in range(count):
                read_row(work.anchors, first + row, first + row, group.visible.sums, row)
            send_values(group, group.visible.sums[:count], work.tables.up)
        else:
            scout = (task - anchor_groups) * size
            first, count = work.anchor_count + scout, min(size, work.scouts - scout)
            _send_scouts(group, work.tables, logits, Draw(work.stream.seed, work.stream.number, scout), count)
        _record(proposal, group, work.hidden_logits.bias, first, count)
    while take_task(seat, len(proposal.sums) // LANES):
        task = task_of(seat)
        for unit in range(0, group.hidden.units, LANES):
            corner = place_in(proposal.by_unit, unit, task * LANES)
            transpose_tile(proposal.sums, (task * LANES, unit), proposal.by_unit, corner)
    while take_task(seat, -(-chains // size)):
        task = task_of(seat)
        _jump(work, scratch, task * size, min(size, chains - task * size))


def _space(job: Job, anchors: int, size: int, threads: int) -> tuple[Weights, _Proposal, list[_Scratch]]:
    proposal = _Proposal(zeros(anchors, padded(job.hidden)), new_table(job.hidden, anchors, np.float32), zeros(anchors))
    scratches = [_Scratch(new_group(job, size), zeros(size, anchors), np.zeros(size)) for _ in range(threads)]
    return new_weights(job), proposal, scratches


def mode_jumps(job: Job, *arguments: Any) -> Tensor:
    call = JumpsCall(*arguments)
    chains, anchors, given = len(call.hidden), len(call.anchors) + call.scouts, call.given
    multiply_adds = (2 * chains + anchors) * job.visible * job.hidden
    threads = team.threads_for(multiply_adds)
    size = group_size(chains, threads)
    tables, proposal, scratches = reused(_space, job, padded(anchors), size, threads)
    weight, visible_bias, hidden_bias = map(as_array, call.parameters)
    counters, nothing = as_array(call.rng), np.zeros((0, 0), np.float32)
    work = _Jumps(
        hidden=as_bytes(call.hidden),
        anchors=rows_of(call.anchors),
        anchor_count=len(call.anchors),
        scouts=int(call.scouts),
        weight=weight,
        tables=tables,
        visible_logits=plain_logits(visible_bias),
        hidden_logits=plain_logits(hidden_bias),
        proposal=proposal,
        values=nothing if given is None else as_array(given.values),
        known=nothing.astype(np.uint8) if given is None else as_bytes(given.known),
        log_chances=nothing if given is None else as_array(given.log_chances),
        stream=Draw(int(counters[0]), int(counters[1]), int(call.first_chain)),
        accepted=np.zeros(chains, bool),
    )
    team.run(_jumps, work, scratches, multiply_adds)
    counters[1:] += 2 + 2 * SCOUT_SWEEPS * bool(call.scouts)
    return torch.from_numpy(work.accepted)
