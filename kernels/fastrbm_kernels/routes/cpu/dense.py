"""The product of two dense matrices, a tile of sums in registers at a time.

It runs inside the kernels, which cannot call PyTorch's, and its sums stay fp32 when the operands are bf16.
"""

from functools import partial

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastrbm_kernels.routes.cpu.compiler import HAS_AVX512, HAS_BF16, helper
from fastrbm_kernels.routes.cpu.instructions import BFLOAT, FLOAT, I64, LANES, Argument, Value, Writer, primitive

TILE_ROWS, TILE_VECTORS = 6, 4 if HAS_AVX512 else 1
# So many rows of the right operand's columns stay in the cache while the left one passes.
_DEPTH = 512
_FLOATS = ir.VectorType(FLOAT, LANES)


def _dot_of_pairs(code: Writer, left: Value, right: Value, addend: Value) -> Value:
    pairs = ir.VectorType(BFLOAT, 2 * LANES)
    operands = (code.bitcast(vector, pairs) for vector in (left, right))
    return code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, addend, *operands)


def _write_tile(
    code: Writer,
    arrays: list[Argument],
    row: Value,
    column: Value,
    depths: list[Value],
    adds: Value,
    vectors: int,
    paired: bool,
) -> None:
    """Rows past the end repeat the last one."""
    out, left, right = arrays
    last = code.sub(code.length(out, 0), I64(1))
    rows = [code.smallest(code.add(row, I64(offset)), last) for offset in range(TILE_ROWS)]
    columns = [code.add(column, I64(LANES * vector)) for vector in range(vectors)]
    totals = {(r, c): cgutils.alloca_once_value(code.builder, _FLOATS(None)) for r in rows for c in columns}
    with code.if_then(adds):
        for place, total in totals.items():
            code.store(code.read(code.in_rows(out, *place)), total)

    multiply_add = partial(_dot_of_pairs, code) if paired else code.multiply_add
    with cgutils.for_range(code.builder, depths[1], start=depths[0]) as loop:
        across = [code.to_floats(code.read(code.in_rows(right, loop.index, c)), right.type.dtype) for c in columns]
        for r in rows:
            factor = code.spread(code.load(code.element(left, [r, loop.index])))
            for c, values in zip(columns, across, strict=True):
                code.store(multiply_add(values, factor, code.load(totals[r, c])), totals[r, c])
    for place, total in totals.items():
        code.write(code.in_rows(out, *place), code.load(total))


@primitive(types.void)
def _multiply_tile(
    code: Writer, arrays: Argument, corner: Argument, depths: Argument, adds: Argument, form: Argument
) -> None:
    """`form` is the number of vectors, negated if the operands are pairs."""
    row, column = (member.value for member in code.members(corner))
    bounds = [member.value for member in code.members(depths)]
    signs = (1, -1) if HAS_BF16 and code.members(arrays)[2].type.dtype == types.float32 else (1,)
    for case in code.cases(form.value, [sign * (vectors + 1) for sign in signs for vectors in range(TILE_VECTORS)]):
        _write_tile(code, code.members(arrays), row, column, bounds, adds.value, abs(case), paired=case < 0)


@helper
def multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, adds: bool, paired: bool) -> None:
    """`out` becomes, or if it `adds` gains, `left @ right`. Only `left` may have a stride between its columns.

    The others must have whole vectors. If `paired`, each entry of an operand is two bf16 values along the depth.
    """
    depth = left.shape[1]
    for first in range(0, depth, _DEPTH):
        depths = (first, min(first + _DEPTH, depth))
        for column in range(0, out.shape[1], TILE_VECTORS * LANES):
            vectors = min(TILE_VECTORS, (out.shape[1] - column) // LANES)
            for row in range(0, len(out), TILE_ROWS):
                _multiply_tile(
                    (out, left, right), (row, column), depths, adds or first > 0, -vectors if paired else vectors
                )
