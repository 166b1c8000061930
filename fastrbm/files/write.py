"""Writes features, samples and filled tables. A failed write leaves the previous file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from fastrbm.runtime.writing import replacing

from .cells import FORMULA, Text
from .layout import to_number
from .table import dense_rows

SEPARATORS = {".csv": ",", ".tsv": "\t"}
NUMBERS, FRAMES, ALIGNMENTS = (".npy", *SEPARATORS), (*SEPARATORS, ".parquet"), (".fasta", ".fa", ".faa", ".fna")
Target = str | os.PathLike[str] | TextIO


def check_suffix(path: str | os.PathLike[str], suffixes: Sequence[str] = NUMBERS) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise ValueError(
            f"{path}: this is written as {', '.join(suffixes[:-1])} or {suffixes[-1]}. End the name in one of those."
        )
    return suffix


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    is_formula = isinstance(cell, str) and FORMULA.match(cell) and all(to_number(cell, mark) is None for mark in ".,")
    return f"'{cell}" if is_formula else cell


def _write_text(target: Target, frame: pd.DataFrame, header: bool, separator: str) -> None:
    options = {
        "sep": separator,
        "header": header and list(map(_inert, frame.columns)),
        "index": False,
        "lineterminator": "\n",
    }
    if isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            frame.to_csv(file, **options)
    else:
        frame.to_csv(target, **options)


def write_table(target: Target, values: Any, columns: Sequence[str] | None = None) -> None:
    """Writes rows as .npy, .csv or .tsv, by the suffix, or as CSV to a stream.

    Args:
        target: A path, or an open text stream.
        values: (rows, columns).
        columns: Names for the header of a text table; by default it has none.

    Example:
        >>> fastrbm.files.write_table("rows.csv", np.array([[7, 0, 255], [3, 51, 0]]), ["label", "left", "right"])
    """
    suffix = check_suffix(target) if isinstance(target, str | os.PathLike) else ".csv"
    array = dense_rows(values, slice(None))
    if suffix == ".npy" and isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            np.save(file, array, allow_pickle=False)
        return
    frame = pd.DataFrame(array.astype(np.uint8) if array.dtype == bool else array, columns=columns)
    _write_text(target, frame, columns is not None, SEPARATORS[suffix])


def _as_text(value: Any, decimal: str | None) -> Any:
    return str(value).removesuffix(".0").replace(".", decimal or ".") if isinstance(value, float) else _inert(value)


def write_frame(
    target: Target, frame: pd.DataFrame, header: bool = True, source: Text | None = None, new: np.ndarray | None = None
) -> None:
    """With a `source`, only the `new` cells come from the frame. The others, and the table's style, are the file's."""
    suffix = check_suffix(target, FRAMES) if isinstance(target, str | os.PathLike) else ".csv"
    if suffix == ".parquet" and isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            frame.rename(columns=str).to_parquet(file)
        return
    if source is None or new is None:
        frame = frame.reset_index() if frame.index.name is not None else frame.copy()
        for place in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]):
            frame.isetitem(place, frame.iloc[:, place].map(_inert).astype(object))
        return _write_text(target, frame, header, SEPARATORS[suffix])
    cells = source.cells.to_numpy(object, copy=True)
    cells[new] = [_as_text(value, source.decimal) for value in frame.to_numpy(object)[new]]
    separator = source.separator if suffix == ".csv" and source.separator in ";|" else SEPARATORS[suffix]
    _write_text(target, pd.DataFrame(cells, columns=source.cells.columns), header, separator)


def write_fasta(target: Target, sequences: pd.Series) -> None:
    """The index holds the titles."""
    text = "".join(f">{title}\n{sequence}\n" for title, sequence in sequences.items())
    if isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            file.write(text.encode())
    else:
        target.write(text)
