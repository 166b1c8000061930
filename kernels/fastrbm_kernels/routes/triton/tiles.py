"""Tiles of matrices, runs of vectors, and sums in a fixed order.

Matrices are row-major. Scratch copies are padded to an aligned width, and the padding always holds zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton.schedule import INTERPRETED, MOST_PROGRAMS

# Element-wise work goes in strips of rows, and vectors in runs.
STRIP_ROWS = tl.constexpr(8)
RUN = tl.constexpr(256)
_WARP = tl.constexpr(32)


class Matrix(NamedTuple):
    start: tl.tensor
    height: int
    width: int


class Batches(NamedTuple):
    """How torch.tensor_split cuts the row order: the first `longer` batches have one more than `rows`."""

    rows: int
    longer: int


@triton.jit
def floats(scratch: tl.tensor, offset: int) -> tl.tensor:
    return (scratch + offset).to(tl.pointer_type(tl.float32))


@triton.jit
def zero_tile(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLS), tl.float32)


@triton.jit
def tile_count(height: int, width: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.cast((height + ROWS - 1) // ROWS * ((width + COLS - 1) // COLS), tl.int32)


@triton.jit
def tile_corner(tile: int, width: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    index = tl.cast(tile, tl.int32)
    across = (width + COLS - 1) // COLS
    return index // across * ROWS, index % across * COLS


@triton.jit
def _opaque(index: int) -> tl.tensor:
    """Hides a loop's index from LLVM, which would work out every phase's addresses before the first and spill them."""
    index = tl.cast(index, tl.int32)
    if not INTERPRETED:
        index = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], tl.int32, is_pure=True, pack=1)
    return index


@triton.jit
def locate_tile(
    matrix: Matrix, row: int, col: int, ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a tile, and which of them lie in the matrix. `col` is a multiple of COLS."""
    down = tl.expand_dims(tl.arange(0, ROWS), 0 if TRANSPOSED else 1)
    across = tl.expand_dims(tl.arange(0, COLS), 1 if TRANSPOSED else 0)
    corner = matrix.start + (_opaque(row).to(tl.int64) * matrix.width + _opaque(col // COLS) * COLS)
    return corner + (down * matrix.width + across), (down < matrix.height - row) & (across < matrix.width - col)


@triton.jit
def load_tile(matrix: Matrix, row: int, col: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """Zeros past the edges."""
    addresses, inside = locate_tile(matrix, row, col, ROWS, COLS)
    return tl.load(addresses, inside, 0)


@triton.jit
def load_strip(matrix: Matrix, row: int, col: int) -> tl.tensor:
    return load_tile(matrix, row, col, STRIP_ROWS, RUN).to(tl.float32)


@triton.jit
def store_tile(matrix: Matrix, row: int, col: int, values: tl.tensor) -> None:
    addresses, inside = locate_tile(matrix, row, col, values.shape[0], values.shape[1])
    tl.store(addresses, values, inside)


@triton.jit
def trimmed(values: tl.tensor, height: int, width: int, row: int, col: int) -> tl.tensor:
    """Zeroes what lies past the edges, to keep it out of sums and of the padding."""
    down = tl.arange(0, values.shape[0])[:, None]
    across = tl.arange(0, values.shape[1])[None, :]
    return tl.where((down < height - row) & (across < width - col), values, 0.0)


@triton.jit
def load_run(vector: tl.tensor, length: int, start: int, COUNT: tl.constexpr) -> tl.tensor:
    index = start + tl.arange(0, COUNT)
    return tl.load(vector + index, index < length, 0)


@triton.jit
def store_run(vector: tl.tensor, length: int, start: int, values: tl.tensor) -> None:
    index = start + tl.arange(0, values.shape[0])
    tl.store(vector + index, values, index < length)


@triton.jit
def store_part(parts: Matrix, part: int, start: int, values: tl.tensor) -> None:
    store_run(parts.start + tl.cast(part, tl.int64) * parts.width, parts.width, start, values)


@triton.jit
def store_with_sums(matrix: Matrix, parts: Matrix, row: int, col: int, values: tl.tensor) -> None:
    """Stores a tile and its column sums. Summing the rounded values lets centring cancel exactly."""
    rounded = values.to(matrix.start.dtype.element_ty)
    store_tile(matrix, row, col, rounded)
    store_part(parts, row // values.shape[0], col, tl.sum(rounded.to(tl.float32), 0))


@triton.jit
def column_sums(parts: Matrix, start: int, COUNT: tl.constexpr) -> tl.tensor:
    """Adds partial sums in a fixed order. Float atomics would make runs differ."""
    index = start + tl.arange(0, COUNT)
    total = tl.zeros((COUNT,), parts.start.dtype.element_ty)
    # Each thread adds whole columns. Before Triton 3.8, a sum across warps ties up registers for the whole launch.
    for first in tl.range(0, parts.height, STRIP_ROWS, num_stages=1):
        strip = parts.start + _opaque(first).to(tl.int64) * parts.width
        for part in tl.static_range(STRIP_ROWS):
            total += tl.load(
                strip + part * parts.width + index, (first + part < parts.height) & (index < parts.width), 0
            )
    return total


@triton.jit
def store_share(slots: tl.tensor, share: tl.tensor) -> None:
    """This program's share of a scalar. Spare slots are zeroed each time, as a rank with more programs fills them."""
    slot = tl.arange(0, MOST_PROGRAMS)
    is_mine = slot == tl.program_id(0)
    is_spare = (tl.program_id(0) == 0) & (slot >= tl.num_programs(0))
    tl.store(slots + slot, tl.where(is_mine, share, 0.0), is_mine | is_spare)


@triton.jit
def sum_of_shares(slots: tl.tensor) -> tl.tensor:
    """Every warp adds them all, which takes no barrier."""
    return tl.sum(column_sums(Matrix(slots, MOST_PROGRAMS // _WARP, _WARP), 0, _WARP))


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def copy_strip(source: Matrix, target: Matrix, row: int, kept: tl.tensor) -> None:
    """Casts, and adds or drops padding. Entries of the target that are set in `kept`, if given, stay as they are."""
    for col in tl.range(0, target.width, RUN, disable_licm=True):
        addresses, written = locate_tile(target, row, col, STRIP_ROWS, RUN)
        if kept is not None:
            written &= load_strip(Matrix(kept, target.height, target.width), row, col) == 0
        tl.store(addresses, load_strip(source, row, col), written)


@triton.jit
def copy_matrix(source: Matrix, target: Matrix) -> None:
    """The whole grid shares the work."""
    for row in tl.range(
        tl.program_id(0) * STRIP_ROWS, target.height, tl.num_programs(0) * STRIP_ROWS, disable_licm=True
    ):
        copy_strip(source, target, row, kept=None)


@triton.jit
def batch_rows(batches: Batches, step: int) -> tl.tensor:
    return batches.rows + tl.cast(step < batches.longer, tl.int32)


@triton.jit
def batch_start(batches: Batches, step: int) -> tl.tensor:
    return tl.cast(step, tl.int64) * batches.rows + tl.minimum(step, batches.longer)


@triton.jit
def gather_tile(
    data: Matrix, order: tl.tensor, rows: int, row: int, across: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The columns `across` of some of the rows that `order` names, or with None of the first rows, in fp32.

    An index outside the data is never read, and gives NaN so that the step is refused.
    """
    down = row + tl.arange(0, ROWS)[:, None]
    index = (down if order is None else tl.load(order + down, down < rows, 0)).to(tl.int64)
    in_data = (index >= 0) & (index < data.height)
    values = tl.load(data.start + index * data.width + across, in_data & (down < rows) & (across < data.width), 0)
    return tl.where(in_data, values.to(tl.float32), float("nan"))
