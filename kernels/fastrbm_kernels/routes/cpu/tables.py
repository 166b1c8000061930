"""Matrices whose rows are summed. A table is (panels, rows, columns of a panel), so a panel stays in the cache."""

from typing import Any, NamedTuple

import numpy as np

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu.compiler import HAS_AVX512, HAS_FP16, helper, int64
from fastrbm_kernels.routes.cpu.instructions import FP16, LANES
from fastrbm_kernels.routes.cpu.memory import padded, zeros
from fastrbm_kernels.routes.cpu.vectors import clamp, load_within, store, transpose_tile
from fastrbm_kernels.state import LARGEST_OPERAND, OPERAND_GRID

# A panel's sums fit in registers.
PANEL_VECTORS = 8 if HAS_AVX512 else 4
# A task takes so many rows of W.
STRIP = 64
# Adding this and taking it away again rounds a weight to the grid.
_ROUNDER = 1.5 * 2**23 * OPERAND_GRID


class Span(NamedTuple):
    start: int
    stop: int


class Weights(NamedTuple):
    up: np.ndarray  # a row for each visible unit
    down: np.ndarray  # a row for each hidden unit


def operand_type(job: Job) -> Any:
    return FP16 if HAS_FP16 and not job.highest else np.float32


def new_table(rows: int, columns: int, dtype: Any) -> np.ndarray:
    """Lookups read two vectors and two words of rows at a time."""
    width = min(2 * padded(-(-columns // 2)), PANEL_VECTORS * LANES)
    return zeros(-(-columns // width), padded(rows) + LANES, width, dtype=dtype)


def new_weights(job: Job) -> Weights:
    dtype = operand_type(job)
    return Weights(new_table(job.visible, job.hidden, dtype), new_table(job.hidden, job.visible, dtype))


@helper
def place_in(table: np.ndarray, row: int, column: int) -> tuple[int, int, int]:
    panel = np.uint32(column) // np.uint32(table.shape[2])
    return int64(panel), row, column - int64(panel) * table.shape[2]


@helper
def stage(weight: np.ndarray, tables: Weights, strip: int) -> None:
    """Writes a strip of W to both tables. In fp16 the weights lie on a grid, so that fp32 adds them exactly."""
    up, down = tables
    first, stop = strip * STRIP, min((strip + 1) * STRIP, len(weight))
    for row in range(first, stop):
        for panel in range(len(up)):
            start = panel * up.shape[2]
            for column in range(0, min(up.shape[2], weight.shape[1] - start), LANES):
                values = load_within(weight, (row, start + column))
                if up.itemsize == 2:
                    values = clamp(values, -LARGEST_OPERAND, LARGEST_OPERAND) + _ROUNDER - _ROUNDER
                store(up, (panel, row, column), values)
    for column in range(0, weight.shape[1], LANES):
        panel, _, within = place_in(up, first, column)
        for row in range(first, stop, LANES):
            transpose_tile(up, (panel, row, within), down, place_in(down, column, row))
