"""The steps between a file's values and a model's input: chosen once at training, repeated on later files."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from .columns import Selection, argument, check_cells, describe, match, select
from .labels import find_labels
from .table import LazyRows, Table, binary_options, dense_rows, narrowest_integer, row_blocks, row_slices
from .weights import choose_column, find_column, from_column


@dataclass(frozen=True)
class Preprocessing:
    """Drops columns, computes (x - offset) / divisor, then compares with a threshold. Each step is optional.

    Get one from `choose` or `from_dict`.

    Attributes:
        source_width, source_columns: The training file's count and names of columns.
        dropped: The positions of those left out.
        binary_model, spins: Whether the model needs [0, 1], and whether the file held -1 and 1.
        scale, offset, divisor: The scaling asked for, and for "minmax" and "standard" its terms for each kept column.
        threshold: Values above it become 1, and the others 0.
        image_shape: Of a row, if the file held pictures.
        read_options: Keywords of `read_table` for later files.
        weight_column: The position of the rows' weights, if a column held them. It is among the `dropped`.
        weight_file: The name of the file that held them otherwise. It is a record, and is never opened.
    """

    source_width: int
    source_columns: tuple[str, ...] | None = None
    dropped: tuple[int, ...] = ()
    binary_model: bool = False
    spins: bool = False
    scale: str | float | None = None
    offset: tuple[float, ...] | None = None
    divisor: tuple[float, ...] | None = None
    threshold: float | None = None
    image_shape: tuple[int, ...] | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    weight_column: int | None = None
    weight_file: str | None = None

    @classmethod
    def choose(
        cls,
        table: Table,
        *,
        binary_model: bool,
        drop: Selection = (),
        keep: Selection = (),
        scale: str | float | None = None,
        binarize: float | None = None,
        weights: str | int | None = None,
    ) -> Self:
        """Fits the steps to a training table, or raises a ValueError that names the options it needs.

        Args:
            table: From `read_table`.
            binary_model: Whether the result must lie in [0, 1].
            drop: Columns to leave out: names, positions from 0, or ranges.
            keep: Columns to learn from although they look like labels.
            scale: "minmax", "standard", or a number to divide by.
            binarize: A threshold, above which a value becomes 1.
            weights: The name or position of a column of row weights, which is then not a feature.

        Example:
            >>> table = fastrbm.files.Table("rows", np.array([[0.0, 255], [51, 0]]))
            >>> steps = fastrbm.files.Preprocessing.choose(table, binary_model=True, scale=255)
            >>> steps.scale
            255.0
        """
        scale = _checked_scale(scale)
        if binarize is not None and not math.isfinite(binarize):
            raise ValueError(f"--binarize takes a finite threshold, not {binarize}.")
        dropped, insisted = select(table, drop, "--drop"), select(table, keep, "--keep")
        if both := sorted(dropped & insisted):
            raise ValueError(f"{table.path}: {describe(table, both[0])} is given to both --drop and --keep.")
        weight_column = None if weights is None else choose_column(table, weights)
        if weight_column is not None:
            if weight_column in insisted:
                raise ValueError(
                    f"{table.path}: {describe(table, weight_column)} is given to both --weights and --keep."
                )
            dropped.add(weight_column)
        width = table.shape[1]
        labels = find_labels(table, np.delete(np.arange(width), list(dropped)), insisted)
        # Fitted as if the labels were dropped, so that one message can name all the options needed.
        self = cls(width, table.columns, tuple(sorted(dropped | set(labels))), binary_model, scale=scale)
        kept = self._kept
        if not len(kept):
            cause = "--drop leaves no column" if weights is None else "no column is left beside the weights"
            raise ValueError(_label_message(table, labels) + "." if labels else f"{table.path}: {cause}.")
        check_cells(table, kept, can_drop=True)

        spins = binary_model and scale is None and binarize is None and _are_spins(table, kept)
        offset, divisor = _fit_scaling(table, kept, scale) if isinstance(scale, str) else (None, None)
        self = replace(
            self,
            spins=spins,
            weight_column=weight_column,
            offset=offset,
            divisor=divisor,
            threshold=0.0 if spins else None if binarize is None else float(binarize),
            image_shape=None if dropped else table.image_shape,
            read_options={
                "width": width if sparse.issparse(table.values) else len(kept),
                "like": dict(table.conventions),
            },
        )
        misfit = self._misfit(table, kept)
        cure = misfit and f"{misfit}: pass {binary_options(*_span(table.extremes[:, kept]))}"
        if labels:
            raise ValueError(_label_message(table, labels) + (f"; also, {cure}." if cure else "."))
        if cure:
            raise ValueError(f"{table.path}: {cure}.")
        return self

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the model's inputs."""
        return self.source_columns and tuple(self.source_columns[position] for position in self._kept)

    def apply(self, table: Table) -> Any:
        """The model's input: an array or CSR matrix, or rows produced on demand where the table is on disk.

        Args:
            table: With the training table's columns, which are matched by name if both have names.

        Example:
            >>> table = fastrbm.files.Table("rows", np.array([[0.0, 255], [51, 0]]))
            >>> steps = fastrbm.files.Preprocessing.choose(table, binary_model=True, scale=255)
            >>> steps.apply(table).shape
            (2, 2)
        """
        positions = self._positions(table)
        check_cells(table, positions, can_drop=False)
        if misfit := self._misfit(table, positions):
            raise ValueError(f"{table.path}: {misfit}. Give it values in the units of the training file.")
        values = table.values
        all_columns = np.array_equal(positions, np.arange(table.shape[1]))
        if all_columns and self.scale is None and self.threshold is None:
            return values

        columns = slice(None) if all_columns else positions
        offset, divisor = self._scaling()
        dtype = self._input_type(table, positions)
        if sparse.issparse(values) and not self._convert(np.zeros(len(positions)), offset, divisor).any():
            result = values[:, columns]
            stored = result.indices
            data = self._convert(result.data, offset[stored], divisor[stored]).astype(dtype)
            result = sparse.csr_matrix((data, stored, result.indptr), shape=result.shape, copy=True)
            result.eliminate_zeros()
            return result
        shape = (table.shape[0], len(positions))
        lazy = LazyRows(shape, dtype, lambda rows: self._convert(dense_rows(values, rows)[:, columns], offset, divisor))
        if type(values) is not np.ndarray:
            return lazy
        result = np.empty(shape, dtype)
        for rows in row_slices(shape):
            result[rows] = lazy[rows]
        return result

    def weights(self, table: Table) -> np.ndarray | None:
        """Each row's weight, for `sample_weight`. None unless a column held them in training, and this table has it.

        Args:
            table: As for `apply`.

        Example:
            >>> table = fastrbm.files.Table("rows", np.array([[0, 1, 30], [1, 0, 2]]), ("a", "b", "count"))
            >>> fastrbm.files.Preprocessing.choose(table, binary_model=True, weights="count").weights(table)
            array([30.,  2.])
        """
        position = find_column(table, self.source_columns, self.source_width, self.weight_column)
        if position is None or (sparse.issparse(table.values) and not table.extremes[:, position].any()):
            return None  # a sparse file leaves a column out by storing nothing in it
        return from_column(table, position)

    def restore(self, values: Any) -> np.ndarray:
        """Samples in the training file's units. Binarized values stay 0 and 1: the threshold cannot be undone.

        Args:
            values: (rows, the model's features).

        Example:
            >>> table = fastrbm.files.Table("rows", np.array([[0.0, 255], [51, 0]]))
            >>> steps = fastrbm.files.Preprocessing.choose(table, binary_model=True, scale=255)
            >>> steps.restore([[0, 1]]).tolist() == [[0, 255]]
            True
        """
        values = np.asarray(values)
        if self.spins:
            return 2 * values.astype(np.int8 if values.dtype.kind in "biu" else values.dtype) - 1
        if self.scale is None or self.threshold is not None:
            return values
        offset, divisor = self._scaling()
        return values * divisor + offset

    def to_dict(self) -> dict[str, Any]:
        """The steps as plain JSON values, as a model's `preprocessing` holds them.

        Example:
            >>> table = fastrbm.files.Table("rows", np.array([[0.0, 255], [51, 0]]))
            >>> steps = fastrbm.files.Preprocessing.choose(table, binary_model=True, scale=255)
            >>> steps.to_dict()["source_width"]
            2
        """
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The steps that `to_dict` described.

        Args:
            stored: Such as the `preprocessing` of a model that the command line trained.

        Example:
            >>> fastrbm.files.Preprocessing.from_dict({"source_width": 3, "dropped": [0]}).dropped
            (0,)
        """
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
        }
        return cls(**fields)

    @property
    def _kept(self) -> np.ndarray:
        return np.delete(np.arange(self.source_width), list(self.dropped))

    def _positions(self, table: Table) -> np.ndarray:
        """Where a table has the model's inputs."""
        by_name = self.source_columns and table.columns
        if self.weight_column is not None and not by_name and table.shape[1] == self.source_width - 1:
            return self._kept - (self._kept > self.weight_column)  # it lacks only the weights
        return match(table, self.source_columns, self.source_width, self._kept)

    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and divisor of each kept column."""
        width = self.source_width - len(self.dropped)
        return np.broadcast_to(self.offset or 0.0, width), np.broadcast_to(self.divisor or self.scale or 1.0, width)

    def _convert(self, values: np.ndarray, offset: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        if self.scale is not None:
            values = (values - offset if self.offset else values) / divisor
        if self.threshold is not None:
            return values > self.threshold
        # Later files may pass the extremes of the training file.
        return values.clip(0, 1) if self.binary_model and self.scale == "minmax" else values

    def _input_type(self, table: Table, positions: np.ndarray) -> np.dtype:
        if self.threshold is not None:
            return np.dtype(np.uint8)
        if self.scale is not None:
            return np.dtype(np.float32)
        dtype = table.values.dtype
        # A dropped column of row numbers may be all that made the type wide.
        wide_integers = dtype.kind in "iu" and dtype.itemsize > 1
        return narrowest_integer(*_span(table.extremes[:, positions])) if wide_integers else dtype

    def _misfit(self, table: Table, positions: np.ndarray) -> str | None:
        """What keeps these columns from being a binary model's input, if anything."""
        if not self.binary_model or (self.threshold is not None and not self.spins):
            return None
        extremes = table.extremes[:, positions]
        low, high = _span(extremes if self.spins else self._convert(extremes, *self._scaling()))
        least = -1 if self.spins else 0
        if least <= low and high <= 1:
            return None
        scaled = "" if self.scale is None else " after scaling"
        return f"the values run from {low:g} to {high:g}{scaled}, but the binary model takes {least} to 1"


def _span(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _checked_scale(scale: str | float | None) -> str | float | None:
    if scale is None or scale in ("minmax", "standard"):
        return scale
    try:
        if 0 < float(scale) < math.inf:
            return float(scale)
    except ValueError:
        pass
    raise ValueError(f"--scale takes minmax, standard or a positive number to divide by, not {scale!r}.")


def _are_spins(table: Table, kept: np.ndarray) -> bool:
    low, high = _span(table.extremes[:, kept])
    return low == -1 and high <= 1 and all((np.abs(block[:, kept]) == 1).all() for block in row_blocks(table.values))


def _fit_scaling(table: Table, kept: np.ndarray, scale: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each column's offset and divisor. A constant column becomes 0."""
    low, high = table.extremes[:, kept]
    offset, spread = low, high - low
    if scale == "standard":
        rows = table.shape[0]
        offset = low + sum((block[:, kept] - low).sum(axis=0) for block in row_blocks(table.values)) / rows
        spread = np.sqrt(sum(((block[:, kept] - offset) ** 2).sum(axis=0) for block in row_blocks(table.values)) / rows)
    return tuple(offset.tolist()), tuple(np.where(spread > 0, spread, 1.0).tolist())


def _label_message(table: Table, labels: Mapping[int, str]) -> str:
    findings = [f"{describe(table, position)} {reason}" for position, reason in list(labels.items())[:3]]
    if len(labels) > 3:
        findings.append(f"{len(labels) - 3} more columns seem not to be features")
    numeric = [position for position in labels if position not in table.flaws]
    insist = f" (or learn from it anyway with --keep {argument(table, numeric)})" if numeric else ""
    return f"{table.path}: {', and '.join(findings)}. Pass --drop {argument(table, list(labels))}{insist}"
