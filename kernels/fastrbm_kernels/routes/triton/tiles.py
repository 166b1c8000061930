"""What the Triton kernels share: tiles, the product, barriers, ordered sums and random numbers.

Matrices are row-major. Scratch copies are padded to an aligned width, and the padding always holds zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton import plan

# In place of one phase's number: run them all, with barriers between.
ALL_PHASES = tl.constexpr(-1)
MOST_PROGRAMS = tl.constexpr(plan.MOST_PROGRAMS)
# Each barrier counter has a 128-byte line to itself.
COUNTER_STRIDE = tl.constexpr(16)
# Element-wise work goes in strips of rows, and vectors in runs.
STRIP_ROWS = tl.constexpr(8)
RUN = tl.constexpr(256)


class Team(NamedTuple):
    """This program's place among those that share blocks of rows. Spare programs get no blocks."""

    first_block: tl.tensor
    count: tl.tensor
    member: tl.tensor
    members: tl.tensor


@triton.jit
def team_of(members: tl.tensor) -> Team:
    index, count = tl.program_id(0) // members, tl.num_programs(0) // members
    return Team(tl.where(index < count, index, 2**30), count, tl.program_id(0) % members, members)


@triton.jit
def _wait(counter: tl.tensor, arrivals: tl.tensor) -> None:
    # One thread does a scalar atomic, so the block barriers tie the other threads' stores and loads to it.
    tl.debug_barrier()
    seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    # The counter only grows, so this round ends at the next multiple of the number of arrivals.
    everyone = tl.cdiv(seen, arrivals) * arrivals
    while seen < everyone:
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    tl.debug_barrier()


@triton.jit
def grid_barrier(counters: tl.tensor, PHASE: tl.constexpr) -> None:
    """Needs a cooperative launch. When phases are launched one at a time, the launch itself is the barrier."""
    if PHASE == ALL_PHASES:
        _wait(counters, tl.num_programs(0))


@triton.jit
def team_barrier(counters: tl.tensor, team: Team, PHASE: tl.constexpr) -> None:
    if PHASE == ALL_PHASES:  # noqa: SIM102 (the outer test is resolved at compile time)
        if team.first_block < team.count:
            _wait(counters + (1 + team.first_block) * COUNTER_STRIDE, team.members)


@triton.jit
def from_the_end() -> tl.tensor:
    """Side jobs count programs backwards, which gives them to those with the fewest tiles."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def tile_count(height: int, width: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.cast((height + ROWS - 1) // ROWS * ((width + COLS - 1) // COLS), tl.int32)


@triton.jit
def tile_corner(tile: int, width: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    index, across = tl.cast(tile, tl.int32), (width + COLS - 1) // COLS
    return index // across * ROWS, index % across * COLS


@triton.jit
def _addresses(
    matrix: tl.tensor, height: int, width: int, row: int, col: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    corner = matrix + (tl.cast(row, tl.int64) * width + col)
    return corner + (down * width + across), (down < height - row) & (across < width - col)


@triton.jit
def load_tile(
    matrix: tl.tensor, height: int, width: int, row: int, col: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """Zeros past the edges."""
    addresses, inside = _addresses(matrix, height, width, row, col, ROWS, COLS)
    return tl.load(addresses, inside, 0)


@triton.jit
def store_tile(matrix: tl.tensor, height: int, width: int, row: int, col: int, values: tl.tensor) -> None:
    addresses, inside = _addresses(matrix, height, width, row, col, values.shape[0], values.shape[1])
    tl.store(addresses, values, inside)


@triton.jit
def trimmed(values: tl.tensor, height: int, width: int, row: int, col: int) -> tl.tensor:
    """Zeroes what lies past the edges, to keep it out of sums and of the padding."""
    down, across = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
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
def add_product(
    total: tl.tensor,
    left: tl.tensor,
    left_height: int,
    left_width: int,
    right: tl.tensor,
    right_height: int,
    right_width: int,
    row: int,
    col: int,
    DEPTH: tl.constexpr,
    TRANSPOSE_LEFT: tl.constexpr,
    TRANSPOSE_RIGHT: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = total.shape[0]
    COLS: tl.constexpr = total.shape[1]
    for k in range(0, left_height if TRANSPOSE_LEFT else left_width, DEPTH):
        if TRANSPOSE_LEFT:
            a = load_tile(left, left_height, left_width, k, row, DEPTH, ROWS).T
        else:
            a = load_tile(left, left_height, left_width, row, k, ROWS, DEPTH)
        if TRANSPOSE_RIGHT:
            b = load_tile(right, right_height, right_width, col, k, COLS, DEPTH).T
        else:
            b = load_tile(right, right_height, right_width, k, col, DEPTH, COLS)
        total = tl.dot(a, b, total, input_precision="ieee")  # fp32 operands would otherwise be cut to tf32
    return total


@triton.jit
def project(
    inputs: tl.tensor, weight: tl.tensor, rows: int, row: int, col: int, S: tl.constexpr, DOWN: tl.constexpr
) -> tl.tensor:
    """A tile of inputs @ W, or going down of inputs @ W.T."""
    ROWS: tl.constexpr = S.tile_rows
    COLS: tl.constexpr = S.tile_units
    zeros = tl.zeros((ROWS, COLS), tl.float32)
    WIDTH: tl.constexpr = S.padded_hidden if DOWN else S.padded_visible
    return add_product(zeros, inputs, rows, WIDTH, weight, S.visible, S.padded_hidden, row, col, S.depth, False, DOWN)


@triton.jit
def add_outer(
    total: tl.tensor, visible: tl.tensor, hidden: tl.tensor, rows: int, row: int, col: int, S: tl.constexpr
) -> tl.tensor:
    """Adds a tile of visible.T @ hidden."""
    return add_product(
        total, visible, rows, S.padded_visible, hidden, rows, S.padded_hidden, row, col, S.weight_depth, True, False
    )


@triton.jit
def column_sums(parts: tl.tensor, count: int, width: int, start: int, COUNT: tl.constexpr) -> tl.tensor:
    """Adds partial sums in a fixed order. Float atomics would make runs differ."""
    total = tl.zeros((STRIP_ROWS, COUNT), tl.float32)
    for first in tl.range(0, count, STRIP_ROWS, num_stages=1):
        total += load_tile(parts, count, width, first, start, STRIP_ROWS, COUNT)
    return tl.sum(total, 0)


@triton.jit
def store_part(parts: tl.tensor, part: int, width: int, start: int, values: tl.tensor) -> None:
    store_run(parts + tl.cast(part, tl.int64) * width, width, start, values)


@triton.jit
def sum_over_programs(slots: tl.tensor) -> tl.tensor:
    return tl.sum(load_run(slots, tl.num_programs(0), 0, MOST_PROGRAMS))


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def copy_matrix(source: tl.tensor, source_width: int, target: tl.tensor, target_width: int, height: int) -> None:
    """Casts, and adds or drops padding. The whole grid shares the work."""
    for row in range(tl.program_id(0) * STRIP_ROWS, height, tl.num_programs(0) * STRIP_ROWS):
        for col in range(0, target_width, RUN):
            values = load_tile(source, height, source_width, row, col, STRIP_ROWS, RUN).to(tl.float32)
            store_tile(target, height, target_width, row, col, values)


@triton.jit
def batch_bounds(step: int, steps: int, total: int) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of a step's slice of the row order, as torch.tensor_split cuts it."""
    short, longer = total // steps, total % steps
    return step * short + tl.minimum(step, longer), tl.cast(short + (step < longer), tl.int32)


@triton.jit
def gather_tile(
    data: tl.tensor,
    data_rows: int,
    width: int,
    order: tl.tensor,
    rows: int,
    row: int,
    col: int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Rows of `data` in fp32. An index outside the data is never read, and gives NaN so that the step is refused."""
    down, across = row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    index = tl.load(order + down, down < rows, 0).to(tl.int64)
    valid = (index >= 0) & (index < data_rows)
    values = tl.load(data + index * width + across, valid & (down < rows) & (across < width), 0)
    return tl.where(valid, values.to(tl.float32), float("nan"))


@triton.jit
def uniforms(
    seed: tl.tensor, draw: tl.tensor, chain: int, unit: int, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """The tile of reference.random.philox_uniforms whose corner is (chain, unit)."""
    zero = tl.zeros((ROWS // 2, COLS // 2), tl.int32)
    chain_pair = zero + (chain // 2 + tl.arange(0, ROWS // 2))[:, None]
    unit_pair = zero + (unit // 2 + tl.arange(0, COLS // 2))[None, :]
    a, b, c, d = tl.philox(seed, chain_pair, unit_pair, zero + draw.to(tl.int32), zero + (draw >> 32).to(tl.int32))
    halves = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), (ROWS // 16, 8, COLS, 2))
    bits = tl.reshape(tl.permute(halves, (0, 3, 1, 2)), (ROWS, COLS))
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
