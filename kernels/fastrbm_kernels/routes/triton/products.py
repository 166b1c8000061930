"""Matrix products, a tile at a time. Operands come by ordinary loads, or from the copy engine (TMA) if S.tma."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton.tiles import Matrix, locate_tile, zero_tile


class Factors(NamedTuple):
    """With TMA, descriptors stand in for the matrices. They are slow to make, so all tiles of a product share them."""

    left: Matrix
    right: Matrix
    depth: int


@triton.jit
def _factor(matrix: Matrix, ROWS: tl.constexpr, COLS: tl.constexpr, TMA: tl.constexpr) -> Matrix:
    if TMA:
        shape = [tl.maximum(matrix.height, 1), matrix.width]  # a descriptor may not be empty, even if it is never read
        factor = tl.make_tensor_descriptor(matrix.start, shape, [matrix.width, 1], [ROWS, COLS])
    else:
        factor = matrix
    return factor


@triton.jit
def _block(
    factor: Matrix,
    row: int,
    col: int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        block = factor.load([row, col])  # type: ignore[attr-defined]
        block = block.T if TRANSPOSED else block
    else:  # transposing after the load would keep it out of the pipeline on cards before sm_90
        addresses, inside = locate_tile(factor, row, col, ROWS, COLS, TRANSPOSED)
        block = tl.load(addresses, inside, 0)
    return block


@triton.jit
def _add_product(
    total: tl.tensor,
    factors: Factors,
    row: int,
    col: int,
    DEPTH: tl.constexpr,
    TRANSPOSE_LEFT: tl.constexpr,
    TRANSPOSE_RIGHT: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    for k in range(0, factors.depth, DEPTH):
        if TRANSPOSE_LEFT:
            left = _block(factors.left, k, row, DEPTH, ROWS, TRANSPOSED=True, TMA=TMA)
        else:
            left = _block(factors.left, row, k, ROWS, DEPTH, TRANSPOSED=False, TMA=TMA)
        if TRANSPOSE_RIGHT:
            right = _block(factors.right, col, k, COLS, DEPTH, TRANSPOSED=True, TMA=TMA)
        else:
            right = _block(factors.right, k, col, DEPTH, COLS, TRANSPOSED=False, TMA=TMA)
        total = tl.dot(left, right, total, input_precision="ieee")  # fp32 operands would otherwise be cut to tf32
    return total


@triton.jit
def projection(inputs: Matrix, weight: Matrix, S: tl.constexpr, DOWN: tl.constexpr) -> Factors:
    """inputs @ W, or going down inputs @ W.T."""
    left = _factor(inputs, S.tile_rows, S.depth, S.tma)
    right = _factor(weight, S.tile_units if DOWN else S.depth, S.depth if DOWN else S.tile_units, S.tma)
    # This adds zero. Given a constant depth, ptxas unrolls the whole product and spills to load far ahead.
    return Factors(left, right, inputs.width + tl.program_id(1))


@triton.jit
def project(factors: Factors, row: int, col: int, S: tl.constexpr, DOWN: tl.constexpr) -> tl.tensor:
    """A tile of a `projection`."""
    zeros = zero_tile(S.tile_rows, S.tile_units)
    return _add_product(zeros, factors, row, col, S.depth, TRANSPOSE_LEFT=False, TRANSPOSE_RIGHT=DOWN, TMA=S.tma)


@triton.jit
def outer_product(visible: Matrix, hidden: Matrix, S: tl.constexpr) -> Factors:
    """visible.T @ hidden."""
    left = _factor(visible, S.weight_depth, S.weight_rows, S.tma)
    right = _factor(hidden, S.weight_depth, S.weight_cols, S.tma)
    return Factors(left, right, visible.height)


@triton.jit
def add_outer(total: tl.tensor, factors: Factors, row: int, col: int, S: tl.constexpr) -> tl.tensor:
    """Adds a tile of an `outer_product`."""
    return _add_product(total, factors, row, col, S.weight_depth, TRANSPOSE_LEFT=True, TRANSPOSE_RIGHT=False, TMA=S.tma)
