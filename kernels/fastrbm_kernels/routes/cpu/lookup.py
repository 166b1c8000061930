"""Products with dense bits, by the "four Russians" method: the 16 sums of each 4 rows are made once, and looked up."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numba import types

from fastrbm_kernels.routes.cpu.compiler import helper, int64
from fastrbm_kernels.routes.cpu.instructions import I64, LANES, Argument, Value, Writer, primitive
from fastrbm_kernels.routes.cpu.memory import vectors_for, zeros
from fastrbm_kernels.routes.cpu.tables import Span, place_in
from fastrbm_kernels.routes.cpu.vectors import load, store

# The sums of two words of rows, for so many columns, fit in the first cache beside the running totals.
COLUMNS = 2 * LANES
_NIBBLES = 8
# A key is its nibble times this, which an address can scale to the place of that sum.
_KEY_STEP = 16


class Lookup(NamedTuple):
    keys: np.ndarray  # (pairs of words, sums): a byte for each nibble
    choices: np.ndarray  # (nibbles, 16, COLUMNS)
    totals: np.ndarray  # (sums, COLUMNS)


def new_lookup(sums: int, most_rows: int) -> Lookup:
    pairs = -(-vectors_for(most_rows) // 2)
    return Lookup(zeros(pairs, sums, dtype=np.uint64), zeros(_NIBBLES, 16, COLUMNS), zeros(sums, COLUMNS))


@helper
def _keys_of(bits: int) -> int:
    """A byte for each nibble of 32 bits."""
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF
    return ((bits | bits << 4) & 0x0F0F0F0F0F0F0F0F) * _KEY_STEP


@primitive(types.void)
def _sum_choices(code: Writer, choices: Argument, nibble: Argument, table: Argument, corner: Argument) -> None:
    first, target = code.address(table, corner), code.element(choices, [nibble.value, I64(0), I64(0)])
    sums: dict[int, Value] = {}
    for bit in range(4):
        stored = code.read(code.gep(first, [code.mul(code.length(table), I64(bit))]), COLUMNS)
        row = code.to_floats(stored, table.type.dtype)
        sums |= {1 << bit: row} | {key | 1 << bit: code.fadd(value, row) for key, value in sums.items()}
    for key, value in sums.items():
        code.write(code.gep(target, [I64(key * COLUMNS)]), value)


@primitive(types.void)
def _add_choices(code: Writer, lookup: Argument, pair: Argument, number: Argument) -> None:
    keys, choices, totals = code.members(lookup)
    own_keys = code.load(code.element(keys, [pair.value, number.value]))
    target = code.gep(code.array(totals).data, [code.mul(number.value, I64(COLUMNS))])
    parts = []
    for nibble in range(_NIBBLES):
        key = code.and_(code.lshr(own_keys, I64(8 * nibble)), I64(255))
        place = code.add(code.mul(key, I64(COLUMNS // _KEY_STEP)), I64(nibble * 16 * COLUMNS))
        parts.append(code.read(code.gep(code.array(choices).data, [place]), COLUMNS))
    halves = (reduce(code.fadd, half) for half in (parts[:4], [*parts[4:], code.read(target, COLUMNS)]))
    code.write(target, code.fadd(*halves))


@helper
def add_looked_up(
    sums: np.ndarray,
    count: int,
    bits: np.ndarray,
    table: np.ndarray,
    words: Span,
    factor: float,
    adds: bool,
    lookup: Lookup,
) -> None:
    """See sums.multiply_bits."""
    pairs = (words.stop - words.start + 1) // 2
    for pair in range(pairs):
        word = words.start + 2 * pair
        for number in range(count):
            both = int64(bits[number // LANES, word, number % LANES])
            if word + 1 < words.stop:
                both |= int64(bits[number // LANES, word + 1, number % LANES]) << LANES
            lookup.keys[pair, number] = _keys_of(both)

    for column in range(0, sums.shape[1], COLUMNS):
        panel, first_row, within = place_in(table, words.start * LANES, column)
        for pair in range(pairs):
            for nibble in range(_NIBBLES):
                _sum_choices(lookup.choices, nibble, table, (panel, first_row + 4 * (pair * _NIBBLES + nibble), within))
            for number in range(count):
                _add_choices(lookup, pair, number)
        for number in range(count):
            for offset in range(0, COLUMNS, LANES):
                if column + offset < sums.shape[1]:
                    part = load(lookup.totals, (number, offset)) * factor
                    store(
                        sums, (number, column + offset), part + load(sums, (number, column + offset)) if adds else part
                    )
                store(lookup.totals, (number, offset), 0.0)
