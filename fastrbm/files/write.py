"""Writes features and samples."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .table import dense_rows

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_table(path: str | os.PathLike[str], values: Any, columns: Sequence[str] | None = None) -> None:
    """Write rows as .npy, .csv or .tsv, by the suffix. Text files get a header if there are `columns`."""
    suffix = Path(path).suffix.lower()
    if suffix != ".npy" and suffix not in SEPARATORS:
        raise ValueError(f"{path}: tables are written as .npy, .csv or .tsv. End the name in one of those.")
    array = dense_rows(values, slice(None))
    if suffix == ".npy":
        with open(path, "wb") as file:  # given a name in capitals, NumPy would append another suffix
            np.save(file, array, allow_pickle=False)
        return
    frame = pd.DataFrame(array.astype(np.uint8) if array.dtype == bool else array, columns=columns)
    frame.to_csv(path, sep=SEPARATORS[suffix], header=columns is not None, index=False, lineterminator="\n")
