"""Writes features and samples."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from .table import dense_rows

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix != ".npy" and suffix not in SEPARATORS:
        raise ValueError(f"{path}: tables are written as .npy, .csv or .tsv. End the name in one of those.")
    return suffix


def write_table(target: str | os.PathLike[str] | TextIO, values: Any, columns: Sequence[str] | None = None) -> None:
    """Writes rows as .npy, .csv or .tsv, by the suffix, or as CSV to a stream.

    Args:
        target: A path, or an open text stream.
        values: (rows, columns).
        columns: Names for the header of a text table; by default it has none.

    Example:
        >>> fastrbm.files.write_table("rows.csv", np.array([[7, 0, 255], [3, 51, 0]]), ["label", "left", "right"])
    """
    suffix = check_suffix(target) if isinstance(target, (str, os.PathLike)) else ".csv"
    array = dense_rows(values, slice(None))
    if suffix == ".npy" and isinstance(target, (str, os.PathLike)):
        with open(target, "wb") as file:  # given a name in capitals, NumPy would append another suffix
            np.save(file, array, allow_pickle=False)
        return
    frame = pd.DataFrame(array.astype(np.uint8) if array.dtype == bool else array, columns=columns)
    frame.to_csv(target, sep=SEPARATORS[suffix], header=columns is not None, index=False, lineterminator="\n")
