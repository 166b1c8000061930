"""The product of some rows of states and a table, by whichever way is the least work.

States are bits, in arrays of (blocks, words, 16): entry [b, w, r] holds units 16w to 16w + 15 of row 16b + r.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastrbm_kernels.routes.cpu.compiler import boolean, helper, int64
from fastrbm_kernels.routes.cpu.dense import multiply
from fastrbm_kernels.routes.cpu.instructions import FLOAT, I16, I64, LANES, Argument, Value, Writer, primitive
from fastrbm_kernels.routes.cpu.lookup import COLUMNS, Lookup, add_looked_up, new_lookup
from fastrbm_kernels.routes.cpu.memory import vectors_for, zeros
from fastrbm_kernels.routes.cpu.sparse import Terms, add_up, append, new_terms
from fastrbm_kernels.routes.cpu.tables import Span
from fastrbm_kernels.routes.cpu.vectors import VECTOR, first_lanes, total, where

# What becomes of the sums that are there: they go, they are added to, or they are those of the `earlier` bits.
AFRESH, ADDING, BY_CHANGES = range(3)
# Rough costs, in the time of adding one vector from a table.
_LEAST_OF_A_TERM, _OF_A_LIST = 4, 25
_OF_CHOICES, _OF_A_LOOKUP = 280, 11
# Past this share of values that are not 0, a dense product is faster.
_DENSE_SHARE = 0.45


class Space(NamedTuple):
    terms: Terms
    lookup: Lookup


def new_space(sums: int, most_rows: int) -> Space:
    return Space(new_terms(sums, most_rows), new_lookup(sums, most_rows))


def new_bits(rows: int, units: int) -> np.ndarray:
    return zeros(vectors_for(rows), vectors_for(units), LANES, dtype=np.uint16)


@primitive(VECTOR)
def count_differences(
    code: Writer, bits: Argument, others: Argument, compares: Argument, block: Argument, words: Argument
) -> Value:
    """For each row of a block, its bits that differ from the others' if it `compares`, or else from 0."""
    lanes, counts = ir.VectorType(I16, LANES), ir.VectorType(FLOAT, LANES)
    first, stop = (member.value for member in code.members(words))
    running = cgutils.alloca_once_value(code.builder, counts(None))
    with cgutils.for_range(code.builder, stop, start=first) as loop:
        own, other = (code.read(code.element(array, [block.value, loop.index, I64(0)])) for array in (bits, others))
        differing = code.select(compares.value, code.xor(own, other), own)
        ones = code.uitofp(code.intrinsic("llvm.ctpop.v16i16", lanes, differing), counts)
        code.store(code.fadd(code.load(running), ones), running)
    return code.load(running)


@helper
def every_word(bits: np.ndarray) -> Span:
    return Span(int64(0), bits.shape[1])


@helper
def multiply_bits(
    sums: np.ndarray,
    count: int,
    bits: np.ndarray,
    earlier: np.ndarray,
    table: np.ndarray,
    words: Span,
    factor: float,
    start: int,
    space: Space,
) -> None:
    """For each of `count` rows of bits, `factor` times the sum of the table's rows that are on in those words."""
    terms, needed = space.terms, 0.0
    for first in range(0, count, LANES):
        on = count_differences(bits, earlier, False, first // LANES, words)
        goes_on = -(start == ADDING)
        if start == BY_CHANGES:
            changed = count_differences(bits, earlier, True, first // LANES, words)
            goes_on = changed < on
            on = where(goes_on, changed, on)
        needed += total(where(first_lanes(count - first), on, 0.0))
        for lane in range(min(LANES, count - first)):
            terms.goes_on[first + lane] = goes_on >> lane & 1

    of_lists = needed * max(sums.shape[1] // LANES, _LEAST_OF_A_TERM) + count * len(table) * _OF_A_LIST
    lookups = (words.stop - words.start + 1) // 2 * -(-sums.shape[1] // COLUMNS)
    if lookups * (_OF_CHOICES + count * _OF_A_LOOKUP) < of_lists:
        add_looked_up(sums, count, bits, table, words, factor, start == ADDING, space.lookup)
        return

    end = 0
    for number in range(count):
        block, lane = number // LANES, number % LANES
        counted = -int64(start == BY_CHANGES and terms.goes_on[number])
        for word in range(words.start, words.stop):
            before = int64(earlier[block, word, lane]) & counted
            end = append(terms, end, word, int64(bits[block, word, lane]) ^ before, before, factor)
        terms.ends[number + 1] = end
    add_up(sums, count, table, terms)


@helper
def multiply_dense(sums: np.ndarray, values: np.ndarray, table: np.ndarray, first_row: int, adds: bool) -> None:
    for panel in range(len(table)):
        column = panel * table.shape[2]
        out = sums[: len(values), column : column + table.shape[2]]
        multiply(out, values, table[panel, first_row:], adds, boolean(False))


@helper
def multiply_values(
    sums: np.ndarray, values: np.ndarray, bits: np.ndarray, table: np.ndarray, words: Span, adds: bool, terms: Terms
) -> None:
    """The same for rows of any values, which start at the first of the words. The bits say which are not 0."""
    count, first_row, end = len(values), words.start * LANES, 0
    for number in range(count):
        for word in range(words.start, words.stop):
            end = append(terms, end, word, bits[number // LANES, word, number % LANES], 0, 1.0)
        terms.goes_on[number] = adds
        terms.ends[number + 1] = end

    if end > _DENSE_SHARE * values.size:
        multiply_dense(sums, values, table, first_row, adds)
        return
    for number in range(count):
        for term in range(terms.ends[number], terms.ends[number + 1]):
            terms.factors[term] = values[number, terms.rows[term] - first_row]
    add_up(sums, count, table, terms)
