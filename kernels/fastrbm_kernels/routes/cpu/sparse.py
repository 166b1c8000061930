"""Products as sums of listed rows, for where most states are 0, or are as they were a sweep before."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastrbm_kernels.routes.cpu.compiler import HAS_AVX512, helper
from fastrbm_kernels.routes.cpu.instructions import FLOAT, I8, I16, I32, I64, LANES, Argument, Value, Writer, primitive
from fastrbm_kernels.routes.cpu.memory import padded, zeros
from fastrbm_kernels.routes.cpu.tables import PANEL_VECTORS


class Terms(NamedTuple):
    """Sum number n has the terms from `ends[n]` to `ends[n + 1]`: each is a row of a table, times a factor."""

    rows: np.ndarray
    factors: np.ndarray
    ends: np.ndarray
    goes_on: np.ndarray  # whether each sum adds to its earlier value


def new_terms(sums: int, most_rows: int) -> Terms:
    room = sums * padded(most_rows) + LANES
    return Terms(
        np.empty(room, np.uint32), np.empty(room, np.float32), zeros(sums + 1, dtype=np.int64), zeros(sums, dtype=bool)
    )


def _set_lanes_of_byte(code: Writer, byte: Value) -> Value:
    """The numbers of its set bits, then padding, as 8 lanes."""
    numbers = np.argsort(1 - (np.arange(256)[:, None] >> np.arange(8) & 1), axis=1, kind="stable").astype(np.uint8)
    table = code.context.insert_unique_const(code.module, "set_lanes", cgutils.make_bytearray(numbers.tobytes()))
    address = code.gep(code.bitcast(table, I8.as_pointer()), [code.mul(byte, I64(8))])
    return code.zext(code.read(address, 8), ir.VectorType(I32, 8))


def _set_lanes(code: Writer, mask: Value) -> list[tuple[Value, Value]]:
    """For each part of the mask: the numbers of its set bits, then padding; and how many are set."""
    if HAS_AVX512:
        words = ir.VectorType(I32, LANES)
        lanes = words(list(range(LANES)))
        chosen = code.bitcast(code.trunc(mask, I16), ir.VectorType(ir.IntType(1), LANES))
        return [(code.intrinsic("llvm.x86.avx512.mask.compress.v16i32", words, lanes, lanes, chosen), code.ctpop(mask))]
    low, high = code.and_(mask, I64(255)), code.lshr(mask, I64(8))
    high_lanes = code.add(_set_lanes_of_byte(code, high), code.spread(I32(8), 8))
    return [(_set_lanes_of_byte(code, low), code.ctpop(low)), (high_lanes, code.ctpop(high))]


@primitive(types.int64)
def append(
    code: Writer, terms: Argument, end: Argument, word: Argument, mask: Argument, negated: Argument, factor: Argument
) -> Value:
    """Adds a term for each bit of `mask`, which stands for the 16 rows of `word`. Returns the new end."""
    rows, factors = (code.array(member).data for member in code.members(terms)[:2])
    place, first_row = code.number(end), code.mul(code.number(word, types.int32), I32(LANES))
    for lanes, count in _set_lanes(code, code.number(mask)):
        width = lanes.type.count
        signs = code.shl(
            code.lshr(code.spread(code.number(negated, types.int32), width), lanes), code.spread(I32(31), width)
        )
        sizes = code.spread(code.bitcast(code.number(factor, types.float32), I32), width)
        code.write(code.gep(rows, [place]), code.add(lanes, code.spread(first_row, width)))
        code.write(code.gep(factors, [place]), code.xor(sizes, signs))
        place = code.add(place, count)
    return place


def _write_sum(
    code: Writer, target: Value, panel: Value, table: Argument, terms: Argument, number: Value, vectors: int
) -> None:
    rows, factors, ends, goes_on = (code.array(member).data for member in code.members(terms))
    start, stop = (code.load(code.gep(ends, [code.add(number, I64(offset))])) for offset in (0, 1))
    has_earlier = code.trunc(code.load(code.gep(goes_on, [number])), ir.IntType(1))
    offsets = [I64(LANES * vector) for vector in range(vectors)]
    nothing = ir.VectorType(FLOAT, LANES)(None)
    totals = [cgutils.alloca_once_value(code.builder, nothing) for _ in offsets]
    with code.if_then(has_earlier):
        for offset, total in zip(offsets, totals, strict=True):
            code.store(code.read(code.gep(target, [offset])), total)
    width = code.length(table)
    with cgutils.for_range(code.builder, stop, start=start) as loop:
        row = code.gep(panel, [code.mul(code.zext(code.load(code.gep(rows, [loop.index])), I64), width)])
        factor = code.spread(code.load(code.gep(factors, [loop.index])))
        for offset, total in zip(offsets, totals, strict=True):
            values = code.to_floats(code.read(code.gep(row, [offset])), table.type.dtype)
            code.store(code.multiply_add(values, factor, code.load(total)), total)
    for offset, total in zip(offsets, totals, strict=True):
        code.write(code.gep(target, [offset]), code.load(total))


@primitive(types.void)
def _sum_in_panel(
    code: Writer, sums: Argument, index: Argument, table: Argument, corner: Argument, terms: Argument, vectors: Argument
) -> None:
    target, panel, number = code.address(sums, index), code.address(table, corner), code.members(index)[0].value
    for count in code.cases(vectors.value, range(1, PANEL_VECTORS + 1)):
        _write_sum(code, target, panel, table, terms, number, count)


@helper
def add_up(sums: np.ndarray, count: int, table: np.ndarray, terms: Terms) -> None:
    """Works out the first `count` sums."""
    width = table.shape[2]
    for panel in range(len(table)):
        vectors = min(width, sums.shape[1] - panel * width) // LANES
        for number in range(count):
            _sum_in_panel(sums, (number, panel * width), table, (panel, 0, 0), terms, vectors)
