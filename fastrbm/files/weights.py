"""Row weights, from a column of a table or from a file of their own."""

from collections.abc import Sequence

import numpy as np

from .columns import check_cells, column_values, describe, select
from .read import read_table
from .table import Table


def choose_column(table: Table, column: str | int) -> int:
    """The position that a user's name or number means."""
    try:
        positions = select(table, [column], "--weights")
    except ValueError as error:
        raise ValueError(f"{error} For weights in a file of their own, pass --weights-file.") from None
    if len(positions) != 1:
        raise ValueError(f"{table.path}: --weights takes one column, but {column} means {len(positions)}.")
    return positions.pop()


def find_column(table: Table, names: Sequence[str] | None, width: int, position: int | None) -> int | None:
    """Where this table has the weights of a training table that had these names and this width, if it has them."""
    if position is not None and names and table.columns and tuple(names) != table.columns:
        found = [index for index, name in enumerate(table.columns) if name.casefold() == names[position].casefold()]
        return found[0] if len(found) == 1 else None
    return position if table.shape[1] == width else None


def from_column(table: Table, position: int) -> np.ndarray:
    check_cells(table, np.array([position]), can_drop=False)
    weights = column_values(table, position).astype(float)
    place = f"{table.path}: {describe(table, position)}"
    if weights.min() < 0:
        raise ValueError(f"{place} holds {weights.min():g} in row {weights.argmin()}, but a weight cannot be negative.")
    if not weights.any():
        raise ValueError(f"{place} is all 0, but some row must have a weight above that.")
    return weights


def from_file(path: str, data: Table, decimal: str | None = None) -> np.ndarray:
    """One weight for each row of `data`."""
    table = read_table(path, decimal=decimal)
    if table.shape != (data.shape[0], 1):
        cure = " If its commas are decimal marks, pass --decimal ','." if table.shape == (data.shape[0], 2) else ""
        raise ValueError(
            f"{path}: it has {table.shape[0]} row(s) and {table.shape[1]} column(s), but --weights-file takes one "
            f"column, with a weight for each of the {data.shape[0]} rows of {data.path}.{cure}"
        )
    return from_column(table, 0)
