"""Spots label and index columns, which would otherwise be learnt as features."""

import re

import numpy as np
from scipy import sparse

from .table import BLOCK_CELLS, Table, dense_rows

LABEL_NAME = re.compile(r"(.*[ _.-])?(id|label)|labels|class|target|index|idx|unnamed\b.*|", re.IGNORECASE)
FEWEST_PEERS = 4  # it takes this many alike columns to make another stand out
MOST_CLASSES = 200


def find_labels(table: Table, positions: np.ndarray, insisted: set[int]) -> dict[int, str]:
    """Those of the columns that seem not to be features, each with the reason, save the `insisted` ones."""
    reasons = {}
    for position in positions.tolist() if table.columns or table.flaws else ():
        flaw = table.flaws.get(position)
        if flaw and 2 * flaw.cells > table.shape[0] and not flaw.decimal:
            reasons[position] = (
                f"is text ({flaw.place} holds {flaw.cell[:40]!r})"
                if flaw.cell
                else f"is mostly empty, as on {flaw.place}"
            )
        elif table.columns and LABEL_NAME.fullmatch(name := table.columns[position]):
            reasons[position] = "is named like a label or an index" if name else "has no name, like an index"
    if not (table.image_shape or sparse.issparse(table.values)):
        reasons |= _odd_ends(table, positions[~np.isin(positions, [*reasons, *table.flaws])])
    return {position: reasons[position] for position in sorted(reasons) if position not in insisted}


def _odd_ends(table: Table, positions: np.ndarray) -> dict[int, str]:
    """Row numbers, then a column of classes, at either end of the table."""
    # Rows from all over the file, because it may be sorted by class.
    step = max(1, table.shape[0] // np.clip(BLOCK_CELLS // table.shape[1], 50, 2000))
    sample = dense_rows(table.values, slice(None, None, step))
    reasons = {}
    for end in (0, -1):
        if len(positions) > 1 and _numbers_the_rows(sample[:, positions[end]].astype(float), step):
            reasons[int(positions[end])] = "numbers the rows"
            positions = np.delete(positions, end)
    for end in (0, -1) if len(positions) > FEWEST_PEERS else ():
        position, peers = int(positions[end]), np.delete(positions, end)
        if _name_allows_label(table, position, peers) and _stands_out(sample[:, position], sample[:, peers]):
            reasons[position] = "looks like a label, unlike the other columns"
    return reasons


def _numbers_the_rows(column: np.ndarray, step: int) -> bool:
    return len(column) >= (4 if column[0] in (0, 1) else 10) and bool((np.diff(column) == step).all())


def _name_allows_label(table: Table, position: int, peers: np.ndarray) -> bool:
    """Named columns may well differ in kind, unless all others are one series, such as pixel_0, pixel_1, ..."""
    if not table.columns:
        return True
    stems = {re.sub(r"\d+", "", table.columns[peer]) for peer in peers}
    return len(stems) == 1 and re.sub(r"\d+", "", table.columns[position]) not in stems


def _stands_out(column: np.ndarray, peers: np.ndarray) -> bool:
    if (column != np.rint(column)).any() or column.min() == column.max():
        return False
    if (np.abs(peers) == 1).all() and peers.min() < 0:
        return bool((np.abs(column) != 1).any())
    if peers.min() >= 0 and peers.max() <= 1:
        if column.min() < 0 or column.max() > 1:
            return True
        if (peers == np.rint(peers)).all():
            return False
    # Among small counts, one column or another resembles classes by chance; among pixels or reals, none does.
    peers_differ = peers.max() > 10 * float(column.max()) or (peers != np.rint(peers)).any()
    return bool(peers_differ and _like_classes(column[:, None])[0] and not _like_classes(peers).any())


def _like_classes(sample: np.ndarray) -> np.ndarray:
    """For each column, whether it has a few whole numbers with hardly a gap, none of which fills it."""
    ordered = np.sort(sample.astype(float), axis=0)
    distinct = 1 + (np.diff(ordered, axis=0) > 0).sum(axis=0)
    whole = (ordered == np.rint(ordered)).all(axis=0)
    gapless = ordered[-1] - ordered[0] < 1.5 * distinct
    varied = (ordered == ordered[len(ordered) // 2]).mean(axis=0) <= 0.9
    return whole & gapless & varied & (distinct <= min(MOST_CLASSES, len(ordered) // 5))
