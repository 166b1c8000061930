"""What every reader returns: rows of numbers, in memory or still on disk."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

BLOCK_CELLS = 1 << 21  # how much of a table is handled at once


@dataclass(frozen=True)
class LazyRows:
    """A matrix whose rows are produced only when a slice of them is asked for."""

    shape: tuple[int, int]
    dtype: np.dtype
    fetch: Callable[[slice], np.ndarray]
    ndim = 2

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self.fetch(rows), self.dtype).reshape(-1, self.shape[1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class Flaw(NamedTuple):
    """The first cell of a column that is no finite number, and how many such cells the column has."""

    place: str
    cell: str
    cells: int = 1
    decimal: str | None = None  # the decimal mark with which the cell would be a number


@dataclass(frozen=True, eq=False)
class Table:
    """A file's contents, one example a row, as `read_table` returns them.

    Attributes:
        path: For messages.
        values: (rows, columns): an array, memory map, h5py data set, CSR matrix or LazyRows.
        columns: Their names, if the file has any.
        image_shape: Of a row, if the file held pictures.
        flaws: By column, the cells of a text file that hold no number. They are 0 in `values`, and become an error
            only when their column is used, so that a column of names can still be dropped.
        conventions: For `read_table`'s `like`.
    """

    path: str
    values: Any
    columns: tuple[str, ...] | None = None
    image_shape: tuple[int, ...] | None = None
    flaws: Mapping[int, Flaw] = field(default_factory=dict)
    conventions: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns)."""
        return self.values.shape

    @cached_property
    def extremes(self) -> np.ndarray:
        """Each column's least and greatest value, as two rows; cached because it takes a pass over the file."""
        if sparse.issparse(self.values):
            return sparse.vstack([self.values.min(axis=0), self.values.max(axis=0)]).toarray().astype(float)
        low, high = np.full(self.shape[1], np.inf), np.full(self.shape[1], -np.inf)
        for block in row_blocks(self.values):
            low, high = np.minimum(low, block.min(axis=0)), np.maximum(high, block.max(axis=0))
        return np.stack([low, high])


def dense_rows(values: Any, rows: slice) -> np.ndarray:
    block = values[rows]
    return block.toarray() if sparse.issparse(block) else np.asarray(block)


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, BLOCK_CELLS // max(1, shape[1]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def row_blocks(values: Any) -> Iterator[np.ndarray]:
    return (dense_rows(values, rows) for rows in row_slices(values.shape))


def narrowest_integer(low: float, high: float) -> np.dtype:
    """The smallest type for whole numbers in this range."""
    fitting = (kind for kind in ("u1", "i1", "i2", "i4") if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return np.dtype(next(fitting, "f8"))


def binary_options(low: float, high: float) -> str:
    """The options that bring values of this range into [0, 1], the likeliest first."""
    if low >= 0 and 127 < high <= 255:
        return "--scale 255, --scale minmax or --binarize 127"
    return f"--scale minmax or --binarize {(low + high) / 2:g}"
