"""Readers of the formats that hold arrays: NumPy, HDF5, MATLAB, IDX and LIBSVM."""

import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import IO, Any

import h5py
import numpy as np
import scipy.io
from scipy import sparse

from .table import LazyRows, Table, binary_options, dense_rows

# A label, then index:value pairs up to the end of the line, or of the bytes looked at.
LIBSVM_LINE = re.compile(
    rb"^[-+]?\d+((,\d+)+|\.?\d*([eE][-+]?\d+)?)([ \t]+(qid|\d+):[-+.\deE]+)++[ \t\r]*(#.*|\d+:?\Z)?$", re.MULTILINE
)
NUMERIC_KINDS = "biuf"
MATLAB_NUMERIC = re.compile(r"double|single|logical|sparse|u?int\d+")

Shapes = Mapping[str, tuple[int, ...]]


def read_npy(path: str, source: str | IO[bytes]) -> Table:
    try:
        array = np.load(source, mmap_mode="r" if isinstance(source, str) else None, allow_pickle=False)
    except ValueError as error:
        raise ValueError(
            f"the array is cut short or holds Python objects, which are never unpickled ({error})."
        ) from error
    return _table(path, array)


def read_npz(path: str, variable: str | None, like: Mapping[str, Any]) -> Table:
    with np.load(path, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive):
            return _table(path, sparse.load_npz(path))
        shapes = {}
        for name in archive:
            with archive.zip.open(f"{name}.npy") as member:  # only the header: the arrays may be large
                if np.lib.format.read_magic(member) == (1, 0):  # later versions are for record arrays
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                    if dtype.kind in NUMERIC_KINDS:
                        shapes[name] = shape
        return _chosen_table(path, shapes, archive.__getitem__, variable, like)


def read_matlab(path: str, source: str | IO[bytes], variable: str | None, like: Mapping[str, Any]) -> Table:
    def load(name: str) -> Any:
        array = scipy.io.loadmat(source, variable_names=[name], appendmat=False)[name]
        return np.moveaxis(array, -1, 0) if _images_come_last(array.shape) else array

    listing = scipy.io.whosmat(source, appendmat=False)
    shapes = {name: shape for name, shape, kind in listing if MATLAB_NUMERIC.fullmatch(kind)}
    return _chosen_table(path, shapes, load, variable, like)


def read_hdf5(path: str, source: str | IO[bytes], variable: str | None, like: Mapping[str, Any], matlab: bool) -> Table:
    file = h5py.File(source, "r")  # stays open as long as the data set is in use
    shapes = {}

    def note(name: str, item: Any) -> None:
        if "MATLAB_sparse" in item.attrs:
            shapes[name] = (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
        elif isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in NUMERIC_KINDS:
            if not matlab:
                shapes[name] = item.shape
            elif MATLAB_NUMERIC.fullmatch(np.bytes_(item.attrs.get("MATLAB_class", "")).decode()) and name[0] != "#":
                shapes[name] = item.shape[::-1]

    def load(name: str) -> Any:
        item = file[name]
        if isinstance(item, h5py.Group):
            return sparse.csc_matrix((item["data"][:], item["ir"][:], item["jc"][:]), shape=shapes[name])
        return _MatlabArray(item) if matlab else item

    file.visititems(note)
    return _chosen_table(path, shapes, load, variable and variable.lstrip("/"), like)


def read_idx(path: str, stream: IO[bytes]) -> Table:
    import idx2numpy

    try:
        return _table(path, idx2numpy.convert_from_file(stream))
    except idx2numpy.FormatError as error:
        raise EOFError(error) from None  # reported as a damaged file, as for the other formats


def read_libsvm(path: str, stream: IO[bytes], width: int | None, like: Mapping[str, Any]) -> Table:
    from sklearn.datasets import load_svmlight_file  # takes a second to import

    try:
        values, _labels = load_svmlight_file(stream, zero_based=True, multilabel=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"this starts as a LIBSVM file but is not a valid one ({error}).") from error
    # Guessing anew for a later file would shift all its columns whenever feature 0 happens to be absent.
    first_index = like.get("first_index", int(values.indices.min(initial=1)))
    if (values.indices < first_index).any():
        raise ValueError("its features are numbered from 0, but those of the training file were numbered from 1.")
    shape = (values.shape[0], max(values.shape[1] - first_index, width or 0))
    values = sparse.csr_matrix((values.data, values.indices - first_index, values.indptr), shape=shape)
    return _table(path, values, first_index=first_index)


class _MatlabArray:
    """A variable of a v7.3 file, which stores its axes in reverse, sliced by example."""

    def __init__(self, stored: h5py.Dataset) -> None:
        self.stored, self.dtype = stored, stored.dtype
        shape = stored.shape[::-1]
        self.images_last = _images_come_last(shape)
        self.shape = (shape[-1], *shape[:-1]) if self.images_last else shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.moveaxis(self.stored[rows].T, -1, 0) if self.images_last else self.stored[..., rows].T


def _images_come_last(shape: tuple[int, ...]) -> bool:
    """MATLAB's habit is height x width (x channels) x examples, which square images give away."""
    return len(shape) > 2 and shape[0] == shape[1] != shape[-1]


def _chosen_table(
    path: str, shapes: Shapes, load: Callable[[str], Any], variable: str | None, like: Mapping[str, Any]
) -> Table:
    """The variable asked for, or else the only one that can be a table: vectors beside it are labels."""
    if not shapes:
        raise ValueError("it holds no array of real numbers (Python objects are never unpickled).")
    tables = [name for name, shape in shapes.items() if sum(size > 1 for size in shape) > 1] or list(shapes)
    if variable is None:
        variable = tables[0] if len(tables) == 1 else like.get("variable")
    if variable is not None and variable in shapes:
        return _table(path, load(variable), variable=variable)

    cause = "it holds several arrays" if variable is None else f"it has no numeric array {variable!r}, only"
    listing = ", ".join(f"{name} ({'x'.join(map(str, shapes[name]))})" for name in tables[:20])
    example = max(tables, key=lambda name: ("train" in name.lower(), math.prod(shapes[name])))
    start = dense_rows(_table(path, load(example)).values, slice(100))
    low, high = float(start.min()), float(start.max())
    needs_scaling = (low < 0 or high > 1) and not (np.abs(start) == 1).all() and math.isfinite(low + high)
    also = f"; a binary model also needs {binary_options(low, high)}" if needs_scaling and not like else ""
    raise ValueError(f"{cause}: {listing}. Choose one, as in --variable {shlex.quote(example)}{also}.")


def _table(path: str, array: Any, **conventions: Any) -> Table:
    """Flatten an array to one example a row, without reading one that is on disk."""
    if array.dtype.kind not in NUMERIC_KINDS:
        raise ValueError(f"the array holds {array.dtype}, not real numbers. Save it as a plain numeric array.")
    if not array.shape or 0 in array.shape:
        raise ValueError(f"the array has shape {array.shape}, so it holds no rows of numbers.")
    shape = (array.shape[0], math.prod(array.shape[1:]))
    native = array.dtype.newbyteorder("=")
    if sparse.issparse(array):
        values = sparse.csr_matrix(array.reshape(shape))
        values.sum_duplicates()
    elif type(array) is np.ndarray:
        values = array.reshape(shape).astype(native, copy=False)
    elif array.dtype.isnative and array.shape == shape and not isinstance(array, _MatlabArray):
        values = array
    elif array.dtype.isnative and isinstance(array, np.memmap) and array.flags.c_contiguous:
        values = array.reshape(shape)
    else:
        values = LazyRows(shape, native, array.__getitem__)
    image_shape = tuple(size for size in array.shape[1:] if size > 1)
    return Table(path, values, image_shape=image_shape if len(image_shape) > 1 else None, conventions=conventions)
