"""A matrix as an operand of dense.multiply: as it is in fp32, or with two bf16 values along the depth in each entry."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from fastrbm_kernels.routes.cpu.compiler import HAS_BF16, helper, int64
from fastrbm_kernels.routes.cpu.instructions import BFLOAT, FLOAT, I16, LANES, Argument, Value, Writer, primitive
from fastrbm_kernels.routes.cpu.memory import zeros
from fastrbm_kernels.routes.cpu.vectors import VECTOR, full, load_within, store, transpose_tile

# Pairs along a row come from two vectors.
WIDE = 2 * LANES


class Tile(NamedTuple):
    """Its first row is even, and its first column a multiple of 32."""

    first_row: int
    stop_row: int
    first_column: int
    stop_column: int


class Operand(NamedTuple):
    across: np.ndarray  # for a product whose depth runs along the matrix's rows
    down: np.ndarray  # and along its columns


def wide(count: int) -> int:
    return -(-count // WIDE) * WIDE


def new_matrix(rows: int, columns: int) -> np.ndarray:
    """Its rows are an odd number of cache lines apart, or those of a column would push each other out of the cache."""
    return zeros(wide(rows), wide(columns) + LANES)


def new_operand(rows: int, columns: int, paired: bool) -> Operand:
    return Operand(new_matrix(rows, wide(columns) >> paired), new_matrix(wide(rows) >> paired, columns))


@helper
def depth_of(count: int, paired: bool) -> int:
    return (count + 1) // 2 if paired else count


@primitive(VECTOR)
def _rounded(code: Writer, first: Argument, second: Argument, weaves: Argument) -> Value:
    """The bits of 32 bf16 values: one vector's and then the other's, or if it `weaves`, theirs in turn."""
    if not HAS_BF16:
        return first.value
    halves = ir.VectorType(BFLOAT, WIDE)
    values = code.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, second.value, first.value)
    words = code.bitcast(values, ir.VectorType(I16, WIDE))
    woven = code.pick([lane // 2 + LANES * (lane % 2) for lane in range(WIDE)], words)
    return code.bitcast(code.select(weaves.value, woven, words), ir.VectorType(FLOAT, LANES))


@helper
def write_across(target: np.ndarray, source: np.ndarray, tile: Tile, paired: bool) -> None:
    for row in range(tile.first_row, tile.stop_row):
        for column in range(tile.first_column, tile.stop_column, WIDE):
            first, second = load_within(source, (row, column)), load_within(source, (row, column + LANES))
            if paired:
                store(target, (row, column // 2), _rounded(first, second, False))
            else:
                store(target, (row, column), first)
                store(target, (row, column + LANES), second)


@helper
def write_down(target: np.ndarray, source: np.ndarray, tile: Tile, paired: bool) -> None:
    if not paired:
        write_across(target, source, tile, paired)
        return
    for row in range(tile.first_row, tile.stop_row, 2):
        for column in range(tile.first_column, tile.stop_column, LANES):
            below = load_within(source, (row + 1, column)) if row + 1 < tile.stop_row else full(0.0)
            store(target, (row // 2, column), _rounded(load_within(source, (row, column)), below, True))


@helper
def write_operand(operand: Operand, source: np.ndarray, tile: Tile, paired: bool) -> None:
    write_across(operand.across, source, tile, paired)
    write_down(operand.down, source, tile, paired)


@helper
def write_transposed(target: np.ndarray, source: np.ndarray, tile: Tile, paired: bool, scratch: np.ndarray) -> None:
    """The `down` form of the source's transpose, from a tile of whole rows that starts at a multiple of 16."""
    for first in range(tile.first_row, tile.stop_row, LANES):
        count = min(LANES, tile.stop_row - first)
        write_across(scratch, source[first:], Tile(int64(0), count, tile.first_column, tile.stop_column), paired)
        for column in range(0, depth_of(tile.stop_column, paired), LANES):
            for row in range(count, LANES):
                store(scratch, (row, column), 0.0)
            transpose_tile(scratch, (0, column), target, (column, first))
