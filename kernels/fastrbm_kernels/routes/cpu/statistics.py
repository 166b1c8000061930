"""The first half of a Bernoulli update: the visible and hidden values of the chains and of a batch."""

from typing import NamedTuple

import numpy as np

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu.chains import (
    Draw,
    Group,
    Logits,
    copy_bits,
    copy_rows,
    draw,
    draw_visible,
    pack,
    send,
    send_up,
    send_values,
    unpack,
)
from fastrbm_kernels.routes.cpu.columns import Columns, expand_row, gaussian_states
from fastrbm_kernels.routes.cpu.compiler import boolean, helper, int64
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import padded, vectors_for, zeros
from fastrbm_kernels.routes.cpu.rows import Rows, coming_after, read_row
from fastrbm_kernels.routes.cpu.sums import new_bits
from fastrbm_kernels.routes.cpu.tables import Weights, new_table, operand_type, place_in
from fastrbm_kernels.routes.cpu.vectors import first_lanes, full, load, load_within, sigmoid, store, where
from fastrbm_kernels.state import FILLING_SWEEPS, UpdateRule


class Statistics(NamedTuple):
    """The chains come first, and the batch starts at the next multiple of 16."""

    visible: np.ndarray  # bits: which values are not 0
    hidden: np.ndarray  # a table
    hidden_totals: np.ndarray  # of each block of 16
    batch: np.ndarray  # its values, from row 0
    kinds: np.ndarray  # for each of its rows, the worst kind in that row's group
    gaussian: np.ndarray | None  # the chains' Gaussian states, if the units are mixed


def new_statistics(job: Job, chains: int, rows: int) -> Statistics:
    both = padded(chains) + padded(rows)
    return Statistics(
        visible=new_bits(both, job.visible),
        hidden=new_table(both, job.hidden, operand_type(job)),
        hidden_totals=zeros(vectors_for(both), padded(job.hidden)),
        batch=zeros(rows, padded(job.visible)),
        kinds=zeros(rows, dtype=np.uint8),
        gaussian=gaussian_states(job.units, padded(chains)) if job.units else None,
    )


@helper
def _record_hidden(found: Statistics, group: Group, bias: np.ndarray, first: int, count: int, sampled: bool) -> None:
    """The totals are of the values as the table has rounded them, so that centring cancels what it should."""
    hidden = group.hidden
    for start in range(0, count, LANES):
        for column in range(0, hidden.units, LANES):
            panel, _, within = place_in(found.hidden, first, column)
            real, running = first_lanes(hidden.units - column), full(0.0)
            for row in range(start, min(start + LANES, count)):
                if sampled:
                    values = where(hidden.states[row // LANES, column // LANES, row - start], 1.0, 0.0)
                else:
                    values = where(real, sigmoid(load(hidden.sums, (row, column)) + load(bias, (0, column))), 0.0)
                store(found.hidden, (panel, first + row, within), values)
                running += load(found.hidden, (panel, first + row, within))
            store(found.hidden_totals, ((first + start) // LANES, column), running)


@helper
def _record_gaussian(found: Statistics, columns: Columns | None, first: int, count: int) -> None:
    if columns is not None:
        copy_rows(columns.values, int64(0), found.gaussian, first, count)


@helper
def advance_chains(
    found: Statistics,
    group: Group,
    chains: np.ndarray,
    first: int,
    count: int,
    tables: Weights,
    logits: tuple[Logits, Logits],
    stream: Draw,
    rule: UpdateRule,
) -> None:
    visible, hidden, space, noise, columns = group
    seed, first_draw, first_chain = stream
    pack(chains, first, count, hidden.states)
    for sweep in range(rule.sweeps):
        number = first_draw + 2 * sweep
        send(hidden, tables.down, visible.sums, space, count, sweep == 0)
        draw_visible(group, columns, logits[0], first, count, Draw(seed, number, first_chain + first))
        send_up(group, columns, tables.up, count, sweep == 0)
        draw(hidden, logits[1], first, count, Draw(seed, number + 1, first_chain + first), noise)
    for chain in range(count):
        unpack(hidden.states, chain, chains, first + chain)

    _record_hidden(found, group, logits[1].bias, first, count, rule.sampled_hidden)
    copy_bits(visible.states, found.visible, first, count)
    _record_gaussian(found, columns, first, count)


@helper
def read_batch(batch: np.ndarray, columns: Columns | None, data: Rows, indices: np.ndarray) -> None:
    for row in range(len(indices)):
        if columns is None:
            read_row(data, indices[row], coming_after(indices, row), batch, row)
        else:
            read_row(data, indices[row], coming_after(indices, row), columns.row, int64(0))
            expand_row(columns, batch, row)


@helper
def fill_batch(
    batch: np.ndarray,
    start: np.ndarray | None,
    group: Group,
    columns: Columns | None,
    tables: Weights,
    logits: tuple[Logits, Logits],
    stream: Draw,
) -> None:
    """Draws the missing cells, from `start`. Without one, none may be missing."""
    if start is None:
        return
    visible, hidden, space, noise, _ = group
    missing, count, any_missing = visible.summed, len(batch), 0  # those bits are idle, as rows go up as values
    for row in range(count):
        for word in range(missing.shape[1]):
            values = load(batch, (row, word * LANES))
            missing[row // LANES, word, row % LANES] = values != values
            any_missing |= values != values
            store(batch, (row, word * LANES), where(values != values, load_within(start, word * LANES), values))
    for sweep in range(FILLING_SWEEPS if any_missing else 0):
        number, first = stream.number + 2 * sweep, stream.first_chain
        send_values(group, batch, tables.up)
        draw(hidden, logits[1], int64(0), count, Draw(stream.seed, number, first), noise)
        send(hidden, tables.down, visible.sums, space, count, sweep == 0)
        draw_visible(group, columns, logits[0], int64(0), count, Draw(stream.seed, number + 1, first))
        for row in range(count):
            for word in range(missing.shape[1]):
                bits, place = (row // LANES, word, row % LANES), (row, word * LANES)
                drawn = where(visible.states[bits], 1.0, 0.0)
                if columns is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
                    if word * LANES < 2 * columns.gaussian:
                        drawn += load(columns.values, place)
                store(batch, place, where(missing[bits], drawn, load(batch, place)))


@helper
def record_batch(
    found: Statistics, group: Group, first: int, count: int, batch_start: int, up: np.ndarray, hidden_bias: np.ndarray
) -> None:
    kind = send_values(group, found.batch[first : first + count], up)
    for number in range(count):
        found.kinds[first + number] = kind
    _record_hidden(found, group, hidden_bias, batch_start + first, count, boolean(False))
    copy_bits(group.visible.states, found.visible, batch_start + first, count)
