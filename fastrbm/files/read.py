"""Recognises a file's format by its first bytes, whatever its name, and hands it to that format's reader."""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, cast

import h5py
from scipy.io.matlab import MatReadError

from . import arrays
from .layout import NoNumbers
from .table import Table
from .text import read_text

_ZIP = b"PK\x03\x04"
START_BYTES = 1 << 16
DAMAGE = (EOFError, OSError, MatReadError, zipfile.BadZipFile, zlib.error)


def read_table(
    path: str | os.PathLike[str],
    *,
    variable: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    width: int | None = None,
    like: Mapping[str, Any] | None = None,
) -> Table:
    """Reads a file of examples, one a row. Options that do not concern its format are ignored.

    Args:
        path: An .npy, .npz, text, IDX, HDF5, MATLAB or LIBSVM file.
        variable: Picks an array of an .npz, HDF5 or MATLAB file, or a member of a zip archive.
        header, decimal: Overrule what a text table seems to have. `decimal` is "." or ",".
        width: The least number of columns of a LIBSVM file.
        like: The `conventions` of an earlier table, which settle only what this file leaves open.

    Example:
        >>> fastrbm.files.write_table("rows.csv", np.array([[7, 0, 255], [3, 51, 0]]), ["label", "left", "right"])
        >>> fastrbm.files.read_table("rows.csv").columns
        ('label', 'left', 'right')
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal takes '.' or ',', not {decimal!r}.")
    path, like = os.fspath(path), like or {}
    with open(path, "rb") as file, explained(path):
        return _read(path, file, variable, header, decimal, width, like)


@contextmanager
def explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Errors get the file's name, and a cause that its user can act on."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path}: this is neither UTF-8 text nor .npy, .npz, IDX, HDF5 or MATLAB data (pickles are never "
            "loaded). Save it in one of those formats, a spreadsheet as 'CSV UTF-8'."
        ) from error
    except DAMAGE as error:
        raise ValueError(f"{path}: the file is damaged or cut short ({error}).") from error
    except NoNumbers as error:
        raise NoNumbers(f"{path}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def unpacked(file: IO[bytes], variable: str | None) -> IO[bytes]:
    """What a gzip file or a zip archive holds. Any other file, and an .npz, stays as it is."""
    start = peek(file)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(file))  # noqa: SIM115 (closed with `file`)
    if not start.startswith(_ZIP):
        return file
    archive = zipfile.ZipFile(file)
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise ValueError("this archive has a password. Unpack it first.")
    if all(name.endswith(".npy") for name in archive.namelist()):
        file.seek(0)
        return file
    return archive.open(_choose_member(archive, variable))


def is_array_file(path: str, variable: str | None) -> bool:
    """Whether it is one of `read_table`'s formats other than a text table."""
    with open(path, "rb") as file, explained(path):
        start = peek(unpacked(file, variable))
    is_binary = start.startswith((_ZIP, b"\x93NUMPY", b"\x89HDF", b"MATLAB 7.3", b"MATLAB 5.0", b"\0\0"))
    return is_binary or h5py.is_hdf5(path) or bool(arrays.LIBSVM_LINE.search(start))


def _read(
    path: str,
    file: IO[bytes],
    variable: str | None,
    header: bool | None,
    decimal: str | None,
    width: int | None,
    like: Mapping[str, Any],
) -> Table:
    stream = unpacked(file, variable)
    start = peek(stream)
    if stream is file and start.startswith(_ZIP):
        return arrays.read_npz(path, variable, like)

    def seekable() -> str | IO[bytes]:
        return path if stream is file else io.BytesIO(stream.read())

    if start.startswith(b"\x93NUMPY"):
        return arrays.read_npy(path, seekable())
    if start.startswith((b"\x89HDF", b"MATLAB 7.3")) or h5py.is_hdf5(path):
        return arrays.read_hdf5(path, seekable(), variable, like, matlab=start.startswith(b"MATLAB"))
    if start.startswith(b"MATLAB 5.0 MAT-file"):
        return arrays.read_matlab(path, seekable(), variable, like)
    if start.startswith(b"\0\0"):
        return arrays.read_idx(path, stream)
    if arrays.LIBSVM_LINE.search(start):
        return arrays.read_libsvm(path, stream, width, like)
    with io.TextIOWrapper(stream, encoding="utf-8-sig") as lines:
        return read_text(path, lines, header, decimal, like)


def peek(stream: IO[bytes]) -> bytes:
    start = stream.read(START_BYTES)
    stream.seek(0)
    return start


def _choose_member(archive: zipfile.ZipFile, variable: str | None) -> str:
    # Archives made on a Mac carry a hidden companion for every file.
    names = [name for name in archive.namelist() if not name.endswith("/") and "/." not in f"/{name}"]
    if "[Content_Types].xml" in names:
        raise ValueError("a workbook is read only for a mixed model. Save the sheet as 'CSV UTF-8'.")
    if any(name.endswith(".pkl") for name in names):
        raise ValueError("this archive holds a pickle, and those are never loaded. Save the array as .npy.")
    if len(names) == 1:
        return names[0]
    if variable not in names:
        raise ValueError(f"this archive holds {', '.join(names[:20]) or 'nothing'}. Choose with --variable NAME.")
    return variable
