"""The sweeps of reference/gibbs.py. Chains are independent, so each group takes all of its sweeps in one task."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.calls import SweepsCall
from fastrbm_kernels.job import Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.routes.cpu import team
from fastrbm_kernels.routes.cpu.chains import (
    Draw,
    Group,
    Logits,
    copy_rows,
    draw,
    draw_visible,
    group_size,
    new_group,
    pack,
    send,
    send_up,
    sum_where_on,
    unpack,
)
from fastrbm_kernels.routes.cpu.columns import Columns
from fastrbm_kernels.routes.cpu.compiler import Kernel, helper, int64
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import as_array, as_bytes, padded_copy, reused
from fastrbm_kernels.routes.cpu.sums import new_bits
from fastrbm_kernels.routes.cpu.tables import STRIP, Weights, new_weights, stage
from fastrbm_kernels.routes.cpu.team import Seat, take_task, task_of
from fastrbm_kernels.state import Tempering

# Sums of very large weights are not exact, so they start afresh after this many sweeps.
_SWEEPS_BY_CHANGES = 64


class _Sweeps(NamedTuple):
    sweeps: int
    visible: np.ndarray
    hidden: np.ndarray
    values: np.ndarray  # the Gaussian states
    clamped: np.ndarray  # with no rows if nothing is
    weight: np.ndarray
    tables: Weights
    visible_bias: np.ndarray  # this and the next two are less the base's
    hidden_bias: np.ndarray
    hidden_inputs: np.ndarray  # the bias, or for each chain that and what its fractional states send up
    visible_base: np.ndarray
    hidden_base: np.ndarray
    ladder: np.ndarray  # with no rows unless tempered
    log_weights: np.ndarray
    stream: Draw


class _Scratch(NamedTuple):
    group: Group
    clamped: np.ndarray
    scales: np.ndarray


@helper
def _keep_clamped(states: np.ndarray, earlier: np.ndarray, clamped: np.ndarray) -> None:
    for block in range(len(states)):
        for word in range(states.shape[1]):
            for lane in range(LANES):
                place = (block, word, lane)
                states[place] ^= (states[place] ^ earlier[place]) & clamped[place]


@helper
def _finish_gaussian(work: _Sweeps, group: Group, columns: Columns, first: int, count: int, sweep: int) -> None:
    """Puts back the clamped states, or adds their share to the log-weights."""
    for chain in range(count if len(work.clamped) or len(work.ladder) else 0):
        beyond_base = 0.0
        for unit in range(2 * columns.gaussian):
            if len(work.clamped) and work.clamped[first + chain, unit]:
                columns.values[chain, unit] = work.values[first + chain, unit]
            beyond_base += columns.values[chain, unit] * (group.visible.sums[chain, unit] + work.visible_bias[0, unit])
        if len(work.ladder):
            change = np.float64(work.ladder[sweep + 1, first + chain]) - work.ladder[sweep, first + chain]
            work.log_weights[first + chain] += change * beyond_base


@helper
def _sweep_group(work: _Sweeps, scratch: _Scratch, columns: Columns | None, first: int, count: int) -> None:
    group = scratch.group
    visible, hidden, space, noise, _ = group
    seed, first_draw, first_chain = work.stream
    tempered, is_exact = len(work.ladder) > 0, work.tables.up.itemsize == 2
    hidden_logits = Logits(work.hidden_inputs, scratch.scales, work.hidden_base)
    visible_logits = Logits(work.visible_bias, scratch.scales, work.visible_base)
    pack(work.visible, first, count, visible.states)
    if len(work.clamped):
        pack(work.clamped, first, count, scratch.clamped)
    if columns is not None:
        copy_rows(work.values, first, columns.values, int64(0), count)

    for sweep in range(work.sweeps):
        afresh = sweep % _SWEEPS_BY_CHANGES == 0 or not is_exact
        for chain in range(count):
            scratch.scales[chain] = work.ladder[sweep, first + chain] if tempered else np.float32(1)
        number = first_draw + 2 * sweep
        send_up(group, columns, work.tables.up, count, afresh)
        draw(hidden, hidden_logits, first, count, Draw(seed, number, first_chain + first), noise)
        send(hidden, work.tables.down, visible.sums, space, count, afresh)
        draw_visible(group, columns, visible_logits, first, count, Draw(seed, number + 1, first_chain + first))
        if columns is not None:
            _finish_gaussian(work, group, columns, first, count, sweep)
        if len(work.clamped):
            _keep_clamped(visible.states, visible.summed, scratch.clamped)
        for chain in range(count * tempered):
            beyond_base = np.float64(sum_where_on(visible.states, chain, visible.sums, chain))
            beyond_base += sum_where_on(visible.states, chain, work.visible_bias, int64(0))
            beyond_base += sum_where_on(hidden.states, chain, work.hidden_bias, int64(0))
            change = np.float64(work.ladder[sweep + 1, first + chain]) - scratch.scales[chain]
            work.log_weights[first + chain] += change * beyond_base

    for chain in range(count):
        unpack(visible.states, chain, work.visible, first + chain)
        unpack(hidden.states, chain, work.hidden, first + chain)
    if columns is not None:
        copy_rows(columns.values, int64(0), work.values, first, count)


@Kernel
def _sweeps(seat: Seat, work: _Sweeps, scratch: _Scratch) -> None:
    units, chains, size = len(work.weight), len(work.visible), len(scratch.scales)
    while take_task(seat, -(-units // STRIP)):
        stage(work.weight, work.tables, task_of(seat))
    while take_task(seat, -(-chains // size)):
        task = task_of(seat)
        _sweep_group(work, scratch, scratch.group.columns, task * size, min(size, chains - task * size))


def _space(job: Job, size: int, threads: int) -> tuple[Weights, list[_Scratch]]:
    return new_weights(job), [
        _Scratch(new_group(job, size), new_bits(size, job.visible), np.ones(size, np.float32)) for _ in range(threads)
    ]


def _sweep_bits(
    job: Job, call: SweepsCall, fractions: Tensor | None = None, values: np.ndarray | None = None
) -> Tensor:
    """For bool states, to which `fractions` are added on the way up. `values` are the padded Gaussian states."""
    chains, tempering = len(call.visible), call.tempering
    of_a_sweep = 2 * chains * job.visible * job.hidden
    threads = team.threads_for(of_a_sweep)
    tables, scratches = reused(_space, job, group_size(chains, threads), threads)
    weight, visible_bias, hidden_bias = map(as_array, call.parameters)
    base = np.zeros(job.visible + job.hidden, np.float32) if tempering is None else as_array(tempering.base_bias)
    visible_base, hidden_base = base[: job.visible], base[job.visible :]
    hidden_inputs = hidden_bias[None]
    if fractions is not None:
        with full_precision():
            hidden_inputs = as_array(call.parameters.hidden_sums(fractions))
    counters = as_array(call.rng)
    work = _Sweeps(
        sweeps=int(call.sweeps),
        visible=as_bytes(call.visible),
        hidden=as_bytes(call.hidden),
        values=np.zeros((chains, 0), np.float32) if values is None else values,
        clamped=np.zeros((0, 0), np.uint8) if call.clamped is None else as_bytes(call.clamped),
        weight=weight,
        tables=tables,
        visible_bias=padded_copy(visible_bias[None] - visible_base),
        hidden_bias=padded_copy(hidden_bias[None] - hidden_base),
        hidden_inputs=padded_copy(hidden_inputs - hidden_base),
        visible_base=padded_copy(visible_base),
        hidden_base=padded_copy(hidden_base),
        ladder=np.zeros((0, 0), np.float32) if tempering is None else as_array(tempering.inverse_temperatures),
        log_weights=np.zeros(0 if tempering is None else chains),
        stream=Draw(int(counters[0]), int(counters[1]), int(call.first_chain)),
    )
    team.run(_sweeps, work, scratches, of_a_sweep * call.sweeps)
    counters[1:] += 2 * call.sweeps
    return torch.from_numpy(work.log_weights)


def _sweep_values(job: Job, call: SweepsCall) -> Tensor:
    """For states of any type. Values other than 0 and 1 last for one sweep, unless they are clamped."""
    visible, clamped, tempering = call.visible, call.clamped, call.tempering
    bits = call._replace(visible=visible == 1, hidden=torch.empty_like(call.hidden, dtype=torch.bool))
    fractions = visible.float().masked_fill(bits.visible, 0)
    if not fractions.any():
        log_weights = _sweep_bits(job, bits)
    else:
        log_weights = _sweep_bits(job, bits._replace(sweeps=1), fractions)
        if call.sweeps > 1:
            rest = tempering and Tempering(tempering.inverse_temperatures[1:], tempering.base_bias)
            kept = None if clamped is None else fractions.masked_fill(~clamped, 0)
            log_weights += _sweep_bits(job, bits._replace(sweeps=call.sweeps - 1, tempering=rest), kept)
    visible.copy_(bits.visible if clamped is None else torch.where(clamped, visible, bits.visible))
    call.hidden.copy_(bits.hidden)
    return log_weights


def _sweep_mixed(job: Job, call: SweepsCall, gaussian_units: int) -> Tensor:
    bits = call._replace(visible=call.visible == 1, hidden=torch.empty_like(call.hidden, dtype=torch.bool))
    bits.visible[:, :gaussian_units] = False
    values = padded_copy(as_array(call.visible[:, :gaussian_units].float()))
    log_weights = _sweep_bits(job, bits, values=values)
    drawn = torch.cat([torch.from_numpy(values[:, :gaussian_units]), bits.visible[:, gaussian_units:]], 1)
    call.visible.copy_(drawn if call.clamped is None else torch.where(call.clamped, call.visible, drawn))
    call.hidden.copy_(bits.hidden)
    return log_weights


def gibbs_sweeps(job: Job, *arguments: Any) -> Tensor:
    call = SweepsCall(*arguments)
    if call.visible.dtype == call.hidden.dtype == torch.bool:
        return _sweep_bits(job, call)
    with torch.no_grad():
        return _sweep_mixed(job, call, job.units.squares.stop) if job.units else _sweep_values(job, call)
