"""The updates of reference/weighted.py, many to a call."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.calls import UpdatesCall, single_steps
from fastrbm_kernels.job import Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.reference.batches import check_order
from fastrbm_kernels.reference.weighted import apply_statistics, filling_start
from fastrbm_kernels.routes.cpu import team
from fastrbm_kernels.routes.cpu.chains import SPOILED, Draw, Group, Logits, group_size, new_group, plain_logits
from fastrbm_kernels.routes.cpu.compiler import Kernel, int64
from fastrbm_kernels.routes.cpu.gradient import (
    Model,
    StripScratch,
    Summary,
    Update,
    move_hidden_bias,
    move_strip,
    new_strip_scratch,
    new_summary,
    summarise,
)
from fastrbm_kernels.routes.cpu.instructions import FP16, LANES
from fastrbm_kernels.routes.cpu.memory import as_array, as_bytes, padded, reused
from fastrbm_kernels.routes.cpu.rows import Rows, batch_of, checked_order, rows_of
from fastrbm_kernels.routes.cpu.statistics import (
    Statistics,
    advance_chains,
    fill_batch,
    new_statistics,
    read_batch,
    record_batch,
)
from fastrbm_kernels.routes.cpu.tables import STRIP, Span, Weights, new_weights, stage
from fastrbm_kernels.routes.cpu.team import Seat, take_task, task_of
from fastrbm_kernels.routes.reference import ReferenceRoute
from fastrbm_kernels.state import FILLING_SWEEPS, UpdateRule
from fastrbm_kernels.units import BERNOULLI


class _Shared(NamedTuple):
    tables: Weights
    found: Statistics
    summary: Summary


class _Scratch(NamedTuple):
    group: Group
    strip: StripScratch


class _Updates(NamedTuple):
    data: Rows
    order: np.ndarray
    rates: np.ndarray
    betas: np.ndarray
    model: Model
    logits: tuple[Logits, Logits]  # of the visible and hidden layers, with the model's biases
    chains: np.ndarray
    rule: UpdateRule
    stream: Draw
    draws: int  # of an update
    filling_start: np.ndarray | None  # if cells may be missing
    applies: bool  # or leaves one update's statistics for the ranks to join
    applied: np.ndarray
    shared: _Shared


@Kernel
def _updates(seat: Seat, work: _Updates, scratch: _Scratch) -> None:
    model, rule, group = work.model, work.rule, scratch.group
    tables, found, summary = work.shared
    units, chains, steps, size = len(model.weight), len(work.chains), len(work.rates), len(group.hidden.sums)
    strips, chain_groups, batch_start = -(-units // STRIP), -(-chains // size), -(-chains // LANES) * LANES
    while take_task(seat, strips):
        stage(model.weight, tables, task_of(seat))

    for step in range(steps):
        start, rows = batch_of(step, steps, len(work.order))
        stream = Draw(work.stream.seed, work.stream.number + work.draws * step, work.stream.first_chain)
        while take_task(seat, chain_groups - (-rows // size)):
            task = task_of(seat)
            if task < chain_groups:
                first = task * size
                count = min(size, chains - first)
                advance_chains(found, group, work.chains, first, count, tables, work.logits, stream, rule)
            else:
                first = (task - chain_groups) * size
                count = min(size, rows - first)
                batch = found.batch[first : first + count]
                read_batch(batch, group.columns, work.data, work.order[start + first : start + first + count])
                filling = Draw(stream.seed, stream.number + 2 * rule.sweeps, stream.first_chain + first)
                fill_batch(batch, work.filling_start, group, group.columns, tables, work.logits, filling)
                record_batch(found, group, first, count, batch_start, tables.up, model.hidden_bias)
        if not work.applies:
            return

        is_last = step == steps - 1
        keeps_average = is_last or work.betas[step] != 1 or work.betas[step + 1] != 1
        update = Update(rows, chains, batch_start, work.rates[step], work.betas[step], rule, keeps_average)
        while take_task(seat, int64(1)):
            summarise(summary, found, model, update)
            work.applied[step] = summary.worst_kind[0] != SPOILED
        while take_task(seat, strips):
            task = task_of(seat)
            if work.applied[step]:
                move_strip(task, scratch.strip, summary, found, model, update)
                if not is_last:
                    stage(model.weight, tables, task)
        while take_task(seat, int64(1)):
            if work.applied[step]:
                move_hidden_bias(summary, model.hidden_bias)


def _space(job: Job, chains: int, rows: int, threads: int) -> tuple[_Shared, list[_Scratch]]:
    size = group_size(chains or rows, threads)
    shared = _Shared(new_weights(job), new_statistics(job, chains, rows), new_summary(job))
    return shared, [_Scratch(new_group(job, size), new_strip_scratch(job, chains + rows)) for _ in range(threads)]


def _run(job: Job, call: UpdatesCall) -> _Updates:
    state, rule, steps = call.state, call.rule, len(call.rates)
    order, counters = checked_order(call.order, call.data), as_array(state.rng)
    chains, rows = len(state.chains), -(-len(order) // steps)
    of_an_update = (3 * job.rows + 2 * rule.sweeps * chains) * job.visible * job.hidden
    shared, scratches = reused(_space, job, padded(chains), padded(rows), team.threads_for(of_an_update))
    weight, visible_bias, hidden_bias, *averages_and_mean = map(as_array, state[:7])
    logits = (plain_logits(visible_bias), plain_logits(hidden_bias))
    squares = (job.units or BERNOULLI).squares
    work = _Updates(
        data=rows_of(call.data),
        order=order,
        rates=as_array(call.rates),
        betas=as_array(call.betas),
        model=Model._make(
            [weight, logits[0].bias, logits[1].bias, *averages_and_mean, Span(squares.start, squares.stop)]
        ),
        logits=logits,
        chains=as_bytes(state.chains),
        rule=UpdateRule(
            int(rule.sweeps), float(rule.l1), float(rule.l2), bool(rule.centered), bool(rule.sampled_hidden)
        ),
        stream=Draw(int(counters[0]), int(counters[1]), int(call.first_chain)),
        draws=2 * (int(rule.sweeps) + FILLING_SWEEPS * job.fills),
        filling_start=as_array(filling_start(state.data_mean)) if job.fills else None,
        applies=call.all_reduce is None,
        applied=np.zeros(steps, bool),
        shared=shared,
    )
    try:
        team.run(_updates, work, scratches, of_an_update * steps)
    finally:  # Ctrl-C is heard only once the kernel has changed W
        visible_bias[:] = work.model.visible_bias[0, : job.visible]
        hidden_bias[:] = work.model.hidden_bias[0, : job.hidden]
        counters[1:] += work.draws * steps
    return work


def _update_with_ranks(job: Job, call: UpdatesCall) -> bool:
    """One update, which the reference finishes."""
    found = _run(job, call).shared.found
    chains, rows = len(call.state.chains), len(call.order)
    table = found.hidden.view(np.float16) if found.hidden.dtype == FP16 else found.hidden
    hidden = torch.from_numpy(np.concatenate(table, axis=1, dtype=np.float32)[:, : job.hidden])
    words = found.visible.transpose(0, 2, 1).reshape(-1, found.visible.shape[1])[:chains].copy()
    visible = np.unpackbits(words.view(np.uint8), axis=1, count=job.visible, bitorder="little").astype(np.float32)
    units = job.units or BERNOULLI
    if found.gaussian is not None:
        visible[:, : units.squares.stop] = found.gaussian[:chains, : units.squares.stop]
    with full_precision():
        return apply_statistics(
            data=(torch.from_numpy(found.batch[:rows, : job.visible]), hidden[padded(chains) :][:rows]),
            chains=(torch.from_numpy(visible), hidden[:chains]),
            s=call.state,
            rule=call.rule,
            rate=float(call.rates),
            beta=float(call.betas),
            all_reduce=call.all_reduce,
            units=units,
        )


def weighted_updates(job: Job, *arguments: Any) -> Tensor:
    call = UpdatesCall(*arguments)
    chains = call.state.chains
    if chains.dtype == torch.bool:
        return _update_bits(job, call)
    bits = chains.bool()
    if not torch.equal(bits.to(chains.dtype), chains):  # only a caller's own start can hold probabilities
        return ReferenceRoute().prepare(job, "")(*call)
    applied = _update_bits(job, call._replace(state=call.state._replace(chains=bits)))
    chains.detach().copy_(bits)
    return applied


def _update_bits(job: Job, call: UpdatesCall) -> Tensor:
    if call.all_reduce is None:
        return torch.from_numpy(_run(job, call).applied)
    check_order(call.order, call.data)  # all of it, before the first update
    return torch.tensor([_update_with_ranks(job, single) for single in single_steps(call)], device=job.device)
