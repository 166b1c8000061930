"""The second half of a Bernoulli update: from the statistics to the parameters, as in reference/weighted.py."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from fastrbm_kernels.job import Job
from fastrbm_kernels.mixed import LEAST_PRECISION, MOST_PRECISION
from fastrbm_kernels.routes.cpu.chains import BINARY, ONE, SPOILED
from fastrbm_kernels.routes.cpu.compiler import boolean, helper, int64
from fastrbm_kernels.routes.cpu.instructions import I16, I64, LANES, Argument, Value, Writer, primitive
from fastrbm_kernels.routes.cpu.memory import padded, zeros
from fastrbm_kernels.routes.cpu.statistics import Statistics
from fastrbm_kernels.routes.cpu.sums import (
    ADDING,
    AFRESH,
    Space,
    count_differences,
    multiply_bits,
    multiply_dense,
    multiply_values,
    new_bits,
    new_space,
)
from fastrbm_kernels.routes.cpu.tables import STRIP, Span
from fastrbm_kernels.routes.cpu.vectors import (
    clamp,
    first_lanes,
    full,
    load,
    load_within,
    multiply_add,
    store,
    store_within,
    total,
)
from fastrbm_kernels.state import UpdateRule


class Model(NamedTuple):
    """The biases are (1, padded units), and so are copies."""

    weight: np.ndarray
    visible_bias: np.ndarray
    hidden_bias: np.ndarray
    weight_average: np.ndarray
    visible_average: np.ndarray
    hidden_average: np.ndarray
    data_mean: np.ndarray
    squares: Span  # the units that have no weights


class Update(NamedTuple):
    rows: int
    chains: int
    batch_start: int  # in the statistics
    rate: float
    beta: float
    rule: UpdateRule
    keeps_average: bool  # of W's statistic, which with beta = 1 is only of use to the caller or to a later beta


class Summary(NamedTuple):
    """What the strips of W share."""

    worst_kind: np.ndarray  # of the batch's rows
    hidden_mean: np.ndarray
    hidden_move: np.ndarray
    centring: np.ndarray  # (strips, hidden): what each strip's change takes from the hidden bias


class StripScratch(NamedTuple):
    space: Space
    columns: np.ndarray  # bits: a row for each visible unit
    gradient: np.ndarray
    of_chains: np.ndarray  # each visible unit's total
    of_batch: np.ndarray


def new_summary(job: Job) -> Summary:
    hidden = padded(job.hidden)
    return Summary(zeros(1, dtype=np.uint8), zeros(hidden), zeros(hidden), zeros(-(-job.visible // STRIP), hidden))


def new_strip_scratch(job: Job, chains_and_rows: int) -> StripScratch:
    space, columns = new_space(STRIP, chains_and_rows), new_bits(STRIP, chains_and_rows)
    return StripScratch(space, columns, zeros(STRIP, padded(job.hidden)), zeros(STRIP), zeros(STRIP))


@helper
def summarise(summary: Summary, found: Statistics, model: Model, update: Update) -> None:
    worst = BINARY
    for row in range(update.rows):
        worst = max(worst, int64(found.kinds[row]))
    summary.worst_kind[0] = worst
    if worst == SPOILED:
        return
    for column in range(0, len(summary.hidden_mean), LANES):
        of_chains = of_batch = full(0.0)
        for start in range(0, update.chains, LANES):
            of_chains += load(found.hidden_totals, (start // LANES, column))
        for start in range(update.batch_start, update.batch_start + update.rows, LANES):
            of_batch += load(found.hidden_totals, (start // LANES, column))
        average = load_within(model.hidden_average, column) * (1 - update.beta)
        average += of_chains * (update.beta / update.chains)
        store_within(model.hidden_average, column, average)
        store(summary.hidden_mean, column, of_batch / update.rows)
        store(summary.hidden_move, column, (of_batch / update.rows - average) * update.rate)


@primitive(types.int64)
def _rows_with(code: Writer, bits: Argument, block: Argument, unit: Argument) -> Value:
    """The mask of a block's rows in which the unit's bit is set."""
    word = code.add(code.mul(block.value, code.length(bits, 1)), code.lshr(unit.value, I64(4)))
    words = code.read(code.gep(code.array(bits).data, [code.mul(word, I64(LANES))]))
    bit = code.spread(code.trunc(code.shl(I64(1), code.and_(unit.value, I64(LANES - 1))), I16))
    is_set = code.icmp_unsigned("!=", code.and_(words, bit), ir.VectorType(I16, LANES)(None))
    return code.zext(code.bitcast(is_set, I16), I64)


@helper
def _take_columns(columns: np.ndarray, bits: np.ndarray, first: int, count: int, start: int, rows: int) -> Span:
    """Transposes some rows' bits, for `count` units from `first`. Returns the words that then hold them."""
    words = Span(start // LANES, -(-(start + rows) // LANES))
    for word in range(words.start, words.stop):
        real = first_lanes(start + rows - word * LANES)
        for number in range(count):
            columns[number // LANES, word, number % LANES] = _rows_with(bits, word, first + number) & real
    return words


@helper
def _count_ones(columns: np.ndarray, words: Span, count: int, totals: np.ndarray) -> None:
    for first in range(0, count, LANES):
        store(totals, first, count_differences(columns, columns, False, first // LANES, words))


@helper
def _mix_with_average(gradient: np.ndarray, average: np.ndarray, update: Update) -> None:
    """With beta = 1 the gradient keeps its bits, so they do not depend on whether this is called."""
    for row in range(len(average)):
        for column in range(0, gradient.shape[1], LANES):
            latest = load(gradient, (row, column))
            if update.beta != 1:
                earlier = load_within(average, (row, column)) * (update.rows * (1 - update.beta))
                latest = latest * update.beta - earlier
                store(gradient, (row, column), latest)
            store_within(average, (row, column), latest * (-1 / update.rows))


@helper
def _add_gaussian_chains(
    scratch: StripScratch, found: Statistics, states: np.ndarray | None, chains: int, units: Span, factor: float
) -> None:
    """These units' bits are 0, so their rows of the gradient are too, until now."""
    if states is None:
        return
    if units.start < units.stop:
        values = states[:chains, units.start : units.stop].T
        multiply_dense(scratch.gradient, values, found.hidden, int64(0), boolean(False))
        for number in range(len(values)):
            for chain in range(chains):
                scratch.of_chains[number] += values[number, chain]
            for column in range(0, scratch.gradient.shape[1], LANES):
                store(scratch.gradient, (number, column), load(scratch.gradient, (number, column)) * factor)


@helper
def _find_gradient(
    scratch: StripScratch, found: Statistics, model: Model, update: Update, first: int, count: int, binary: bool
) -> None:
    """The batch's statistic less the chains', times the batch's rows."""
    space, columns, gradient = scratch.space, scratch.columns, scratch.gradient
    words = _take_columns(columns, found.visible, first, count, int64(0), update.chains)
    _count_ones(columns, words, count, scratch.of_chains)
    factor = np.float32(-update.rows / update.chains)
    multiply_bits(gradient, count, columns, columns, found.hidden, words, factor, int64(AFRESH), space)
    gaussian = Span(first, min(first + count, model.squares.stop))
    _add_gaussian_chains(scratch, found, found.gaussian, update.chains, gaussian, factor)
    if update.keeps_average:
        _mix_with_average(gradient, model.weight_average[first : first + count], update)

    words = _take_columns(columns, found.visible, first, count, update.batch_start, update.rows)
    if binary:
        _count_ones(columns, words, count, scratch.of_batch)
        multiply_bits(gradient, count, columns, columns, found.hidden, words, ONE, int64(ADDING), space)
        return
    for number in range(0, count, LANES):
        running = full(0.0)
        for row in range(update.rows):
            running += load(found.batch, (row, first + number))
        store(scratch.of_batch, number, running)
    values = found.batch[: update.rows, first : first + count].T
    multiply_values(gradient, values, columns, found.hidden, words, boolean(True), space.terms)


@helper
def move_strip(
    strip: int, scratch: StripScratch, summary: Summary, found: Statistics, model: Model, update: Update
) -> None:
    """Updates some rows of W, and their visible biases."""
    first, weight, rate, beta, rule = strip * STRIP, model.weight, update.rate, update.beta, update.rule
    count, centring = min(STRIP, len(weight) - first), summary.centring[strip]
    _find_gradient(scratch, found, model, update, first, count, summary.worst_kind[0] == BINARY)
    for column in range(0, len(centring), LANES):
        store(centring, column, 0.0)

    threshold, centred = np.float32(rate * rule.l1), np.float32(rule.centered)
    for number in range(count):
        unit = first + number
        average = model.visible_average[unit] * (1 - beta) + scratch.of_chains[number] * (beta / update.chains)
        model.visible_average[unit] = average
        unit_move = np.float32(rate * (scratch.of_batch[number] / update.rows - average))
        if model.squares.start <= unit < model.squares.stop:
            precision = model.visible_bias[0, unit] + unit_move
            model.visible_bias[0, unit] = min(max(precision, LEAST_PRECISION), MOST_PRECISION)
            continue
        mean, across = model.data_mean[unit] * centred, full(0.0)
        for column in range(0, len(centring), LANES):
            weights, hidden_mean = load_within(weight, (unit, column)), load(summary.hidden_mean, column)
            change = load(scratch.gradient, (number, column)) * (rate / update.rows)
            change = multiply_add(load(summary.hidden_move, column), -mean, change)
            change = multiply_add(hidden_mean, -unit_move * centred, change)
            change = multiply_add(weights, -rate * rule.l2, change)
            if threshold:
                moved = weights + change
                change = moved - clamp(moved, -threshold, threshold) - weights
            store_within(weight, (unit, column), weights + change)
            across = multiply_add(change, hidden_mean, across)
            store(centring, column, multiply_add(change, mean, load(centring, column)))
        model.visible_bias[0, unit] += unit_move - centred * total(across)


@helper
def move_hidden_bias(summary: Summary, hidden_bias: np.ndarray) -> None:
    for column in range(0, hidden_bias.shape[1], LANES):
        change = load(summary.hidden_move, column)
        for strip in range(len(summary.centring)):
            change -= load(summary.centring, (strip, column))
        store(hidden_bias, (0, column), load(hidden_bias, (0, column)) + change)
