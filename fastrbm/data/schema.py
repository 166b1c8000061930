"""The columns of a table or an alignment: from what a user has to the model's codes, and back."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from fastrbm.data import sequences
from fastrbm.data.columns import KINDS, Categories, Column, Measure, Name, column_like, with_gaps
from fastrbm.data.sources import Source, check_shape
from fastrbm.errors import UnseenValueWarning
from fastrbm.runtime.arrays import as_tensor, is_foreign
from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.units import BERNOULLI, StochasticUnits

Kinds = str | Mapping[Name, str]


def frame_of(data: Any, name: str = "X") -> pd.DataFrame:
    if scipy.sparse.issparse(data):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray(), or use BernoulliRBM.")
    if isinstance(data, Tensor) or is_foreign(data):
        data = as_tensor(data).detach().cpu()
        data = (data.float() if data.dtype.itemsize == 2 and data.is_floating_point() else data).numpy()
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(object), np.nan)
    if not isinstance(data, pd.DataFrame) and hasattr(data, "columns"):  # Polars, Arrow and the like
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame):
        data = np.asarray(data, object if isinstance(data, list | tuple) else None)
        if data.dtype.kind == "c":
            raise ValueError("Complex data not supported; pass real numbers or categories.")
    check_shape(data.shape, name, images=False)
    return data if isinstance(data, pd.DataFrame) else pd.DataFrame(data, copy=False)


def check_kinds(kinds: Any) -> None:
    given = (
        kinds.values() if isinstance(kinds, Mapping) else [] if isinstance(kinds, str) and kinds == "auto" else [kinds]
    )
    if odd := [kind for kind in given if not isinstance(kind, str) or kind not in KINDS]:
        raise ValueError(f"columns must be 'auto', one of {KINDS}, or a dict of those by name; got {odd[0]!r}.")


def _names_of(frame: pd.DataFrame) -> list[Name]:
    """Positions, unless all the labels are text."""
    if not all(isinstance(label, str) for label in frame.columns):
        return list(range(frame.shape[1]))
    if frame.columns.has_duplicates:
        raise ValueError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}; rename one.")
    return list(frame.columns)


def _unit_order(column: Column) -> tuple[int, int]:
    return (0, 0) if isinstance(column, Measure) else (1 + (column.kind == "categorical"), len(column.values))


class Schema:
    """`columns` are in the user's order. Codes have them in that of `units`, which `ordered` gives.

    `container` is what the training data came as: "frame", "array" or "alignment".
    """

    def __init__(self, columns: Sequence[Column], container: str) -> None:
        self.columns, self.container = list(columns), container
        self.order = sorted(range(len(columns)), key=lambda place: _unit_order(columns[place]))
        self.ordered = [columns[place] for place in self.order]
        self.measures = [column for column in self.ordered if isinstance(column, Measure)]
        discrete = [column for column in self.ordered if isinstance(column, Categories)]
        self.units = Mixed(
            gaussian=len(self.measures),
            binary=sum(column.kind == "binary" for column in discrete),
            groups=tuple(len(column.values) for column in discrete if column.kind == "categorical"),
        )
        self.alphabet = "".join(discrete[0].values) if container == "alignment" else ""

    @classmethod
    def of_alignment(cls, sites: int, alphabet: str) -> Self:
        return cls([Categories(site, "categorical", "object", tuple(alphabet)) for site in range(sites)], "alignment")

    @classmethod
    def like(cls, data: Any, kinds: Kinds) -> Self:
        if sequences.is_alignment(data):
            if kinds not in ("auto", "categorical"):
                raise ValueError("Every site of an alignment is categorical; leave columns at 'auto'.")
            letters = sequences.letters_of(data)
            return cls.of_alignment(letters.shape[1], sequences.alphabet_of(letters))
        frame = frame_of(data)
        names = _names_of(frame)
        given = dict(kinds) if isinstance(kinds, Mapping) else {} if kinds == "auto" else dict.fromkeys(names, kinds)
        if unknown := given.keys() - set(names):
            raise ValueError(f"columns names {unknown.pop()!r}, which X lacks. Its first are {names[:10]}.")
        columns = [
            column_like(name, cells, given.get(name)) for name, (_, cells) in zip(names, frame.items(), strict=True)
        ]
        return cls(columns, "frame" if hasattr(data, "columns") else "array")

    def to_dict(self) -> dict[str, Any]:
        if self.alphabet:
            return {"container": self.container, "sites": len(self.columns), "alphabet": self.alphabet}
        return {"container": self.container, "columns": [asdict(column) for column in self.columns]}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        if "alphabet" in saved:
            return cls.of_alignment(saved["sites"], saved["alphabet"])
        columns: list[Column] = [
            Categories(**entry | {"values": tuple(entry["values"])}) if "values" in entry else Measure(**entry)
            for entry in saved["columns"]
        ]
        return cls(columns, saved["container"])

    @property
    def names(self) -> list[Name]:
        return [column.name for column in self.columns]

    @property
    def is_named(self) -> bool:
        return isinstance(self.columns[0].name, str)

    @property
    def column_of_unit(self) -> list[int]:
        """Positions in the user's order."""
        return self.units.over_units(torch.tensor(self.order, device="cpu")).tolist()

    @property
    def unit_names(self) -> list[str]:
        names = [str(column.name) for column in self.measures] + [f"{column.name}²" for column in self.measures]
        for column in self.ordered:
            if isinstance(column, Categories):
                names += [f"{column.name}={value}" for value in column.values[column.kind == "binary" :]]
        return names

    def places_in(self, frame: pd.DataFrame) -> list[int]:
        """Where each of the `ordered` columns is. Named ones may come in any order, and beside others."""
        if self.is_named and isinstance((names := _names_of(frame))[0], str):
            places = {name: place for place, name in enumerate(names)}
            if absent := [name for name in self.names if name not in places]:
                raise ValueError(f"X lacks the model's column {absent[0]!r}. If it is unknown, add it as all NaN.")
            return [places[column.name] for column in self.ordered]
        if frame.shape[1] != len(self.columns):
            raise ValueError(
                f"X has {frame.shape[1]} features, but RBM is expecting {len(self.columns)} features as input."
            )
        return self.order

    def _letters(self, data: Any) -> np.ndarray:
        if not sequences.is_alignment(data):
            raise ValueError("This model was fitted to an alignment, so it takes a list of sequences as text.")
        return sequences.letters_of(data, len(self.columns))

    def _codes_and_unseen(self, data: Any) -> tuple[np.ndarray, dict[Any, Any]]:
        """With one value that is new, if there is any, for each column."""
        if self.alphabet:
            letters = self._letters(data)
            known = self.alphabet + sequences.unsure_letters(self.alphabet)
            rows, sites = np.nonzero(~np.isin(letters, list(known.encode())))
            unseen: dict[Any, Any] = dict(zip(sites.tolist(), map(chr, letters[rows, sites]), strict=True))
            return sequences.codes_of(letters, self.alphabet), unseen
        frame, unseen = frame_of(data), {}
        codes = np.empty((len(frame), len(self.columns)), np.float32 if self.measures else np.float16)
        for number, (column, place) in enumerate(zip(self.ordered, self.places_in(frame), strict=True)):
            cells = with_gaps(frame.iloc[:, place])
            codes[:, number] = column.encode(cells).clip(-1e15, 1e15)  # so that a square stays finite
            if (new := np.isnan(codes[:, number]) & cells.notna().to_numpy()).any():
                unseen[column.name] = cells[new].tolist()[0]
        return codes, unseen

    def encode(self, data: Any, strict: bool = False) -> np.ndarray:
        """One number for each column, and NaN for a missing cell. If `strict`, a value that is new is an error."""
        codes, unseen = self._codes_and_unseen(data)
        if unseen:
            some = ", ".join(f"{value!r} in column {name!r}" for name, value in list(unseen.items())[:5])
            if strict:
                raise ValueError(f"The model has not seen {some}.")
            warnings.warn(f"Values not seen in training count as missing: {some}.", UnseenValueWarning, stacklevel=4)
        fits_a_byte = not self.measures and max(self.units.sizes) <= 256 and not np.isnan(codes).any()
        return codes.astype(np.uint8) if fits_a_byte else codes

    def encode_given(self, given: Mapping[Name, Any]) -> np.ndarray:
        """One row, whose other cells are missing."""
        if unknown := given.keys() - set(self.names):
            raise ValueError(f"given names {unknown.pop()!r}, which is no column. The first are {self.names[:10]}.")
        if self.alphabet:
            return self.encode(["".join(given.get(site, "?") for site in self.names)], strict=True)
        return self.encode([[given.get(name) for name in self.names]], strict=True)

    def log_slopes(self, codes: np.ndarray) -> np.ndarray:
        """For each row, what turns a log-density of its codes into one in the data's units."""
        slopes = (np.nan_to_num(column.log_slope(codes[:, place])) for place, column in enumerate(self.measures))
        return sum(slopes, np.zeros(len(codes)))

    def _spelled(self, codes: np.ndarray) -> np.ndarray:
        return np.frombuffer(self.alphabet.encode(), np.uint8)[codes.astype(int)]

    def _values(self, cells: np.ndarray) -> list[pd.Series]:
        return [
            column.tidied(values) if isinstance(column, Measure) else column.decode(values)
            for column, values in zip(self.ordered, cells.T, strict=True)
        ]

    def cells_of(self, codes: np.ndarray, variances: np.ndarray | None = None) -> np.ndarray:
        """Gaussian columns in the data's units, and the others still as codes. Given `variances`, those are means."""
        cells = codes.astype(float)
        for place, column in enumerate(self.measures):
            cells[:, place] = column.values_of(codes[:, place], 0.0 if variances is None else variances[place])
        return cells

    def table(self, cells: np.ndarray, given: Mapping[Name, Any] | None = None) -> Any:
        """From `cells_of`, in the kind of container that was fitted. `given` numbers keep all their digits."""
        if self.alphabet:
            return sequences.spelled(self._spelled(cells))
        values = dict(zip((column.name for column in self.ordered), self._values(cells), strict=True))
        for column in self.measures:
            if given and not pd.isna(value := given.get(column.name)):
                values[column.name] = pd.Series(pd.to_numeric(value), range(len(cells)))
        frame = pd.DataFrame({name: values[name] for name in self.names})
        return frame if self.container == "frame" else frame.to_numpy()

    def filled(self, data: Any, cells: np.ndarray) -> Any:
        """A copy of `data` with these cells where it has none: as text, a data frame or a NumPy array."""
        if self.alphabet:
            letters = np.frombuffer("".join(data).encode(), np.uint8).reshape(cells.shape)
            missing = np.isin(self._letters(data), list(sequences.unsure_letters(self.alphabet).encode()))
            return sequences.spelled(np.where(missing, self._spelled(cells), letters))
        frame = frame_of(data).copy()
        for place, values in zip(self.places_in(frame), self._values(cells), strict=True):
            own = frame.iloc[:, place]
            if (missing := with_gaps(own).isna().to_numpy()).any():
                frame.isetitem(place, _with_cells(own, missing, values))
        return frame if hasattr(data, "columns") else frame.to_numpy()


def _with_cells(own: pd.Series, missing: np.ndarray, values: pd.Series) -> pd.Series:
    """It keeps its type, if that can hold them."""
    both = pd.Series(np.where(missing, values.to_numpy(object), own.to_numpy(object)), own.index, object)
    if isinstance(own.dtype, pd.CategoricalDtype):
        new = [value for value in both.unique() if value not in own.cat.categories]
        return both.astype(own.cat.add_categories(new).dtype)
    is_text = pd.api.types.is_string_dtype(own.dtype)
    fits = own.dtype.kind == values.dtype.kind or (own.dtype.kind == "f" and values.dtype.kind in "iuf") or is_text
    return both.astype(own.dtype) if fits else both.infer_objects()


def visible_units(schema: Schema | None) -> StochasticUnits:
    """Binary columns alone are a Bernoulli RBM's, which every route serves."""
    return schema.units if schema and (schema.units.gaussian or schema.units.groups) else BERNOULLI


def as_units(codes: Source, schema: Schema | None, device: torch.device) -> Source:
    units = visible_units(schema)
    return codes.mapped(units.expand, units.width, device) if isinstance(units, Mixed) else codes
