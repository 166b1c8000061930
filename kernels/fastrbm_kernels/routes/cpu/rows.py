"""Reads rows of data as floats. One compiled kernel takes every type."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.reference.batches import check_order
from fastrbm_kernels.routes.cpu.compiler import HAS_FP16, helper
from fastrbm_kernels.routes.cpu.instructions import BF16, FP16, LANES
from fastrbm_kernels.routes.cpu.memory import as_array
from fastrbm_kernels.routes.cpu.vectors import load_within, prefetch, store


class Rows(NamedTuple):
    """Only the array of the data's own type has any columns."""

    uint8: np.ndarray
    float16: np.ndarray
    bfloat16: np.ndarray
    float32: np.ndarray
    float64: np.ndarray


NO_ROWS = Rows(*(np.zeros((0, 0), dtype) for dtype in (np.uint8, FP16, BF16, np.float32, np.float64)))
_FIELDS = {
    torch.bool: ("uint8", torch.uint8),
    torch.uint8: ("uint8", torch.uint8),
    torch.float16: ("float16", torch.uint16),
    torch.bfloat16: ("bfloat16", torch.int16),
    torch.float32: ("float32", torch.float32),
    torch.float64: ("float64", torch.float64),
}


def rows_of(data: Tensor) -> Rows:
    field, stored = _FIELDS[data.dtype]
    return NO_ROWS._replace(**{field: as_array(data.detach().view(stored))})


def checked_order(order: Tensor, data: Tensor) -> np.ndarray:
    check_order(order, data)
    return as_array(order).astype(np.int64, copy=False)


@helper
def batch_of(step: int, steps: int, draws: int) -> tuple[int, int]:
    """Where a step's slice of the order starts, and its length."""
    short, longer = divmod(draws, steps)
    return step * short + min(step, longer), short + (step < longer)


@helper
def coming_after(order: np.ndarray, place: int) -> int:
    return order[min(place + 2, len(order) - 1)]


@helper
def read_row(data: Rows, index: int, coming: int, target: np.ndarray, row: int) -> None:
    """The target's padding becomes 0. Row `coming` is asked for meanwhile, since shuffled rows are in no cache."""
    for column in range(0, data.uint8.shape[1], LANES):
        prefetch(data.uint8, (coming, column))
        store(target, (row, column), load_within(data.uint8, (index, column)))
    for column in range(0, data.float32.shape[1], LANES):
        prefetch(data.float32, (coming, column))
        store(target, (row, column), load_within(data.float32, (index, column)))
    for column in range(0, data.float64.shape[1], LANES):
        store(target, (row, column), load_within(data.float64, (index, column)))
    for column in range(0, data.bfloat16.shape[1], LANES):
        store(target, (row, column), load_within(data.bfloat16, (index, column)))
    if HAS_FP16:
        for column in range(0, data.float16.shape[1], LANES):
            store(target, (row, column), load_within(data.float16, (index, column)))
