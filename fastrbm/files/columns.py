"""Naming, selecting, matching and checking a table's columns."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from .table import Flaw, Table, row_blocks

Selection = Iterable[str | int | range] | str
POSITIONS = re.compile(r"(-?\d+)(?:-(\d+))?")


def select(table: Table, selection: Selection, option: str) -> set[int]:
    """The positions meant by names, positions (-1 is the last), ranges such as 2-5, and lists such as id,2-5."""
    width, by_name = table.shape[1], _positions_by_name(table.columns or ())

    def resolve(item: str) -> Iterable[int]:
        # Positions go before names, so that the names 0,1,2 beside an index column leave no doubt.
        if match := POSITIONS.fullmatch(item):
            first, last = int(match[1]), int(match[2] or match[1])
            if -width <= first <= last < width:
                return [position % width for position in range(first, last + 1)]
        if item and item in (names := table.columns or ()):
            return [position for position, name in enumerate(names) if name == item]
        if item and item.casefold() in by_name:
            return by_name[item.casefold()]
        if "," in item:
            return [position for part in item.split(",") for position in resolve(part.strip())]
        named = f" and named {listing(table.columns)}" if table.columns else " and have no names"
        raise ValueError(f"{table.path}: {option} {item} matches no column. They are numbered 0 to {width - 1}{named}.")

    items = [selection] if isinstance(selection, str) else selection
    singles = (single for item in items for single in (item if isinstance(item, range) else [item]))
    return {position for single in singles for position in resolve(str(single).strip())}


def match(table: Table, names: Sequence[str] | None, width: int, kept: np.ndarray) -> np.ndarray:
    """Where this table has the `kept` columns of a training table that had these names and this width."""
    if names and table.columns and tuple(names) != table.columns:
        by_name = _positions_by_name(table.columns)
        wanted = [names[position] for position in kept]
        if absent := [name for name in wanted if name.casefold() not in by_name]:
            raise ValueError(
                f"{table.path}: the model needs the columns {listing(absent)}, which this file lacks. "
                "Rename its columns, or match them by position with a file that has no header."
            )
        found = [[p for p in by_name[name.casefold()] if table.columns[p] == name] for name in wanted]
        found = [exact or by_name[name.casefold()] for exact, name in zip(found, wanted, strict=True)]
        if all(len(positions) == 1 for positions in found) and len({p for (p,) in found}) == len(found):
            return np.array(found).ravel()
        if tuple(wanted) != table.columns:
            raise ValueError(f"{table.path}: some column names repeat, so the columns must be ordered as in training.")
    if table.shape[1] == width:
        return kept
    if table.shape[1] == len(kept):
        return np.arange(len(kept))
    expected = f"{width}" if width == len(kept) else f"{len(kept)} (or {width} with those dropped in training)"
    raise ValueError(f"{table.path}: it has {table.shape[1]} columns, but the model takes {expected}.")


def check_cells(table: Table, positions: np.ndarray, can_drop: bool) -> None:
    """Refuse the first of these columns that has a missing, infinite or non-numeric cell."""
    flawed = positions[np.isin(positions, list(table.flaws))]
    if len(flawed):
        column = int(flawed[0])
        flaw = table.flaws[column]
    elif table.values.dtype.kind == "f" and not (finite := np.isfinite(table.extremes[:, positions]).all(axis=0)).all():
        column = int(positions[finite.argmin()])
        cells = column_values(table, column)
        row = np.isfinite(cells).argmin()
        flaw = Flaw(f"row {row}", str(cells[row]))
    else:
        return
    cause = f"holds {flaw.cell[:40]!r}, which is not a finite number" if flaw.cell else "is empty"
    cure = f"Pass --decimal '{flaw.decimal}' or correct the cell" if flaw.decimal else "Correct the cell"
    drop = f", or leave the column out with --drop {argument(table, [column])}" if can_drop else ""
    raise ValueError(f"{table.path}: {flaw.place}, {describe(table, column)} {cause}. {cure}{drop}.")


def column_values(table: Table, position: int) -> np.ndarray:
    if sparse.issparse(table.values):
        return table.values[:, [position]].toarray().ravel()
    return np.concatenate([block[:, position].copy() for block in row_blocks(table.values)])


def describe(table: Table, position: int) -> str:
    name = table.columns[position] if table.columns else ""
    return f"column {position} ({name!r})" if name else f"column {position}"


def argument(table: Table, positions: Sequence[int]) -> str:
    """These columns as one shell word for --drop or --keep: by name where the name is safe, else by position."""
    if len(positions) > 2 and positions[-1] - positions[0] == len(positions) - 1:
        return f"{positions[0]}-{positions[-1]}"
    names = table.columns or ()

    def word(position: int) -> str:
        usable = names and re.fullmatch(r"[^\W\d][\w .]*", names[position]) and names.count(names[position]) == 1
        return names[position] if usable else str(position)

    return shlex.quote(",".join(map(word, positions)))


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _positions_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name.casefold()].append(position)
    return positions
