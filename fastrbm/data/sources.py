"""One interface over arrays, memory maps, HDF5 data sets, sparse matrices, Datasets and DataLoaders."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.utils import check_array
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastrbm.data.spool import spool
from fastrbm.ops.checks import DATA_TYPES
from fastrbm.runtime.arrays import as_tensor, is_foreign
from fastrbm.runtime.devices import CPU, home_of, upload
from fastrbm.runtime.pacing import paced

# Values handled at a time by a pass over the data: within the cache on a CPU, worth a launch on a GPU.
CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**22}


@dataclass(frozen=True, eq=False)
class Source:
    """Rows that can be read in any order. `read` takes a slice, or ascending row numbers."""

    rows: int
    width: int
    dtype: torch.dtype
    read: Callable[[slice | np.ndarray], Tensor]
    tensor: Tensor | None = None  # all rows at once, where they already exist as one
    on_disk: bool = False  # scattered reads are slow
    labels: np.ndarray | None = None
    vector: bool = False  # the user gave one column as a 1D array
    device: torch.device = CPU  # of what `read` gives
    sparse: Any = None  # the rows as a CSR matrix, if they came as one
    codes: Any = None  # of a table's columns, if the rows are their units

    def chunk_starts(self, device: torch.device, least_width: int = 1) -> range:
        return range(0, self.rows, max(CHUNK_VALUES[device.type] // max(self.width, least_width), 16))

    def chunks(self, device: torch.device, least_width: int = 1) -> Iterator[tuple[slice, Tensor]]:
        starts = self.chunk_starts(device, least_width)
        for start in paced(starts, device):
            rows = slice(start, min(start + starts.step, self.rows))
            yield rows, self.read(rows).to(device)

    def mapped(self, function: Callable[[Tensor], Tensor], width: int, device: torch.device) -> "Source":
        """Rows computed on `device` each time that they are read."""

        def read(rows: slice | np.ndarray) -> Tensor:
            return function(self.read(rows).to(device, torch.float32))

        return replace(self, width=width, dtype=torch.float32, read=read, tensor=None, device=device, sparse=None)

    def gathered(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """All rows as one contiguous tensor on `device`."""
        dtype = dtype or self.dtype
        if self.tensor is not None:
            return self.tensor.to(device, dtype).contiguous()
        whole = torch.empty(self.rows, self.width, dtype=dtype, device=device)
        for rows, chunk in self.chunks(device):
            whole[rows] = chunk
        return whole


def device_of(data: Any) -> torch.device:
    """Where the rows are, without opening them."""
    return data.device if isinstance(data, Source) else home_of(data)


def _from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "buif":
        raise ValueError(f"The data must be real numbers, not {array.dtype}; convert or drop the other columns.")
    if array.dtype.str[1:] not in ("b1", "u1", "f2", "f4", "f8"):
        array = array.astype(np.float32)
    if not array.dtype.isnative or not array.flags.aligned or min(array.strides) < 0:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return as_tensor(array)


def tensor_source(tensor: Tensor, on_disk: bool = False) -> Source:
    def read(rows: slice | np.ndarray) -> Tensor:
        return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, upload(rows, tensor.device))

    rows, width = tensor.shape
    return Source(rows, width, tensor.dtype, read, tensor, on_disk, device=tensor.device)


def _sliced_source(array: Any) -> Source:
    """Anything with a shape that gives rows by slice. Images are flattened."""
    width = math.prod(array.shape[1:])

    def read(rows: slice | np.ndarray) -> Tensor:
        if isinstance(rows, slice):
            return _from_numpy(np.asarray(array[rows])).reshape(-1, width)
        if isinstance(array, np.ndarray) or not len(rows):
            return _from_numpy(array[rows] if len(rows) else np.asarray(array[:0])).reshape(-1, width)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 8) + 1)
        return torch.cat([read(slice(int(run[0]), int(run[-1]) + 1))[run - run[0]] for run in runs])

    return Source(array.shape[0], width, read(slice(0, 1)).dtype, read, on_disk=True)


def _sparse_source(matrix: Any) -> Source:
    def read(rows: slice | np.ndarray) -> Tensor:
        return _from_numpy(matrix[rows].toarray())

    return Source(matrix.shape[0], matrix.shape[1], read(slice(0, 1)).dtype, read, sparse=matrix)


def check_shape(shape: tuple[int, ...], name: str, images: bool) -> None:
    if len(shape) < 2 or (len(shape) > 2 and not images):
        raise ValueError(
            f"{name} must be a 2D array of rows by features, but has shape {tuple(shape)}. Reshape your data: "
            f"{name}.reshape(len({name}), -1) keeps one example a row, and {name}.reshape(1, -1) makes a single row."
        )
    if 0 in shape:
        found = "0 sample(s), no rows," if not shape[0] else "0 feature(s)"
        raise ValueError(f"{name} has {found} (shape={tuple(shape)}) while a minimum of 1 is required. Pass some data.")


def open_source(data: Any, name: str = "X") -> Source:
    """Checks the shape and type, but not yet the values. Nothing is copied that need not be."""
    if isinstance(data, Source):
        return data
    if isinstance(data, (Dataset, DataLoader, Iterator)):
        rows, labels = spool(data)
        return replace(open_source(rows, name), labels=labels)
    if isinstance(data, Tensor) or is_foreign(data):
        tensor = as_tensor(data).detach()
        check_shape(tensor.shape, name, images=False)
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a dense real tensor; pass sparse data as a SciPy matrix.")
        return tensor_source(tensor if tensor.dtype in DATA_TYPES else tensor.float())
    if np.ma.is_masked(data):
        raise ValueError(
            f"{name} has masked entries; fill them first, as with {name}.filled(np.nan) for missing cells."
        )
    in_memory = isinstance(data, np.ndarray) or scipy.sparse.issparse(data) or hasattr(data, "iloc")
    if isinstance(data, np.memmap) or (
        not in_memory and all(hasattr(data, a) for a in ("shape", "dtype", "__getitem__"))
    ):
        check_shape(data.shape, name, images=True)
        return _sliced_source(data)
    array = check_array(
        data,
        accept_sparse="csr",
        ensure_all_finite=False,
        ensure_2d=False,
        allow_nd=True,
        ensure_min_samples=0,
        ensure_min_features=0,
        input_name=name,
    )
    check_shape(array.shape, name, images=False)
    if scipy.sparse.issparse(array):
        return _sparse_source(array)
    # A view of a memory map, or whole numbers too many to copy, are converted as they are read.
    if array.dtype.kind in "iu" and array.dtype != np.uint8 and array.size > 2**26:
        return replace(_sliced_source(array), on_disk=False)
    return tensor_source(_from_numpy(array))
