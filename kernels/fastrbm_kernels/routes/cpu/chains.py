"""A group of chains that one thread advances, and its half-sweeps. sums.py says how states are kept as bits."""

from typing import NamedTuple

import numpy as np

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu.columns import Columns, draw_columns, new_columns
from fastrbm_kernels.routes.cpu.compiler import boolean, helper, int64
from fastrbm_kernels.routes.cpu.draws import fill_uniforms
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import padded, padded_copy, zeros
from fastrbm_kernels.routes.cpu.sums import (
    AFRESH,
    BY_CHANGES,
    Space,
    every_word,
    multiply_bits,
    multiply_dense,
    multiply_values,
    new_bits,
    new_space,
)
from fastrbm_kernels.routes.cpu.vectors import (
    copy_words,
    exp,
    first_lanes,
    full,
    load,
    load_within,
    multiply_add,
    store,
    store_within,
    total,
    where,
)

# A group reads all of a table at each half-sweep, so it should be large; but its sums should stay in the cache.
LARGEST_GROUP = 128
_UNIT_SCALES = np.ones(LARGEST_GROUP, np.float32)
ONE = np.float32(1)
# What rows of data hold.
BINARY, FRACTIONAL, SPOILED = range(3)


class Layer(NamedTuple):
    units: int
    states: np.ndarray
    summed: np.ndarray  # the states that the other layer's sums are of
    sums: np.ndarray  # (chains, units), without the bias


class Group(NamedTuple):
    visible: Layer
    hidden: Layer
    space: Space
    noise: np.ndarray
    # None for binary units. Numba leaves their code out of a function that gets this None as an argument of its own.
    columns: Columns | None


class Logits(NamedTuple):
    """A unit's logit is (sum + bias) * scale + base."""

    bias: np.ndarray  # (1, units), or a row for each chain
    scales: np.ndarray  # one for each chain of the group
    base: np.ndarray


class Draw(NamedTuple):
    seed: int
    number: int
    first_chain: int  # of the group, among all ranks' chains


def group_size(chains: int, threads: int) -> int:
    return min(padded(max(-(-chains // threads), 1)), LARGEST_GROUP)


def plain_logits(bias: np.ndarray) -> Logits:
    """With a copy of the bias."""
    return Logits(padded_copy(bias[None]), _UNIT_SCALES, np.zeros(padded(len(bias)), np.float32))


def new_group(job: Job, chains: int) -> Group:
    visible, hidden = (
        Layer(units, new_bits(chains, units), new_bits(chains, units), zeros(chains, padded(units)))
        for units in (job.visible, job.hidden)
    )
    columns = new_columns(job.units, chains) if job.units else None
    return Group(visible, hidden, new_space(chains, max(job.visible, job.hidden)), zeros(LANES, LANES), columns)


@helper
def pack(source: np.ndarray, first: int, count: int, bits: np.ndarray) -> None:
    """From rows of bytes."""
    for chain in range(count):
        for word in range(bits.shape[1]):
            bits[chain // LANES, word, chain % LANES] = load_within(source, (first + chain, word * LANES)) != 0.0


@helper
def unpack(bits: np.ndarray, chain: int, target: np.ndarray, row: int) -> None:
    for word in range(bits.shape[1]):
        store_within(target, (row, word * LANES), where(bits[chain // LANES, word, chain % LANES], 1.0, 0.0))


@helper
def send(source: Layer, table: np.ndarray, sums: np.ndarray, space: Space, count: int, afresh: bool) -> None:
    """Brings the other layer's sums up to date with this layer's states."""
    start = AFRESH if afresh else BY_CHANGES
    multiply_bits(sums, count, source.states, source.summed, table, every_word(source.states), ONE, start, space)
    copy_bits(source.states, source.summed, int64(0), count)


@helper
def copy_bits(source: np.ndarray, target: np.ndarray, first: int, count: int) -> None:
    """The source's chains become the target's from `first` on."""
    for block in range((count + LANES - 1) // LANES):
        for word in range(source.shape[1]):
            copy_words(source, (block, word, 0), target, (first // LANES + block, word, 0))


@helper
def send_values(group: Group, values: np.ndarray, up: np.ndarray) -> int:
    """Makes the hidden sums those of some padded rows, and the visible states their bits. Returns their kind."""
    bits, count = group.visible.states, len(values)
    fractional = spoiled = 0
    for row in range(count):
        for word in range(bits.shape[1]):
            vector = load(values, (row, word * LANES))
            bits[row // LANES, word, row % LANES] = vector != 0.0
            fractional |= (vector != 0.0) & (vector != 1.0)
            spoiled |= vector * 0.0 != 0.0
    if fractional:
        columns = values[:, : group.visible.units]
        multiply_values(group.hidden.sums, columns, bits, up, every_word(bits), boolean(False), group.space.terms)
    else:
        multiply_bits(group.hidden.sums, count, bits, bits, up, every_word(bits), ONE, int64(AFRESH), group.space)
    return SPOILED if spoiled else FRACTIONAL if fractional else BINARY


@helper
def draw(layer: Layer, logits: Logits, first_bias: int, count: int, stream: Draw, noise: np.ndarray) -> None:
    """If each chain has a bias of its own, the group's start at `first_bias`."""
    bias_step = len(logits.bias) > 1
    for block in range((count + LANES - 1) // LANES):
        for word in range(layer.states.shape[1]):
            column = word * LANES
            fill_uniforms(noise, stream.seed, stream.number, stream.first_chain // LANES + block, word)
            negated_base, real = 0.0 - load(logits.base, column), first_lanes(layer.units - column)
            for lane in range(min(LANES, count - block * LANES)):
                chain = block * LANES + lane
                bias = load(logits.bias, ((first_bias + chain) * bias_step, column))
                field = load(layer.sums, (chain, column)) + bias
                odds_against = exp(multiply_add(field, -logits.scales[chain], negated_base))
                uniform = load(noise, (lane, 0))
                layer.states[block, word, lane] = (multiply_add(uniform, odds_against, uniform) < 1.0) & real


@helper
def draw_visible(group: Group, columns: Columns | None, logits: Logits, first: int, count: int, stream: Draw) -> None:
    if columns is None:
        draw(group.visible, logits, first, count, stream, group.noise)
    else:
        draw_columns(columns, group.visible, logits, count, stream, group.noise)


@helper
def send_up(group: Group, columns: Columns | None, up: np.ndarray, count: int, afresh: bool) -> None:
    if columns is None:
        send(group.visible, up, group.hidden.sums, group.space, count, afresh)
    else:
        send(group.visible, up, group.hidden.sums, group.space, count, afresh or columns.gaussian > 0)
        multiply_dense(group.hidden.sums, columns.values[:count, : columns.gaussian], up, int64(0), boolean(True))


@helper
def copy_rows(source: np.ndarray, row: int, target: np.ndarray, place: int, count: int) -> None:
    for offset in range(count):
        for column in range(0, source.shape[1], LANES):
            store(target, (place + offset, column), load(source, (row + offset, column)))


@helper
def sum_where_on(bits: np.ndarray, chain: int, values: np.ndarray, row: int) -> float:
    """Of a row of values, over the chain's units that are on."""
    running = full(0.0)
    for word in range(bits.shape[1]):
        running += where(bits[chain // LANES, word, chain % LANES], load(values, (row, word * LANES)), 0.0)
    return total(running)
