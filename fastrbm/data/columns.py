"""One column of a table: its kind, and the way between its values and the numbers that a model sees."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

KINDS = ("binary", "categorical", "gaussian")
MOST_CATEGORIES = 1000
# Whole numbers with at most so many values are categories, as genotypes and grades are.
MOST_WHOLE_CATEGORIES = 10
# With more values than this, nearly all of them different, a column names its rows and says nothing about them.
_FEWEST_IDENTIFIERS = 20
_NUMBER_WITH_A_UNIT = r"[-+]?[$€£¥]? ?[-+]?\d[\d.,]* ?\D{0,8}"
# A bend must gain a row so many nats over a straight line.
_WORTH_OF_A_BEND = 0.05
_MOST_ROWS_FOR_A_BEND = 4096

# Numbers are given to so many digits of their column's spread.
_DIGITS = 4

Name = str | int


@dataclass(frozen=True)
class Categories:
    """A binary column has two, and one unit for them."""

    name: Name
    kind: str
    dtype: str
    values: tuple[Any, ...]

    def encode(self, cells: pd.Series) -> np.ndarray:
        """NaN for a cell that is missing, or holds none of the values. A number may come as text, or text as one."""
        places, distinct = pd.factorize(cells)
        codes = {value: code for code, value in enumerate(self.values)}

        def code_of(value: Any) -> float:
            spellings = [value, str(value)]
            with suppress(TypeError, ValueError, OverflowError):
                spellings += [float(value)]
                spellings += [str(int(value))] if int(value) == value else []
            return next((codes[spelling] for spelling in spellings if spelling in codes), math.nan)

        return np.array([*map(code_of, distinct), math.nan])[places]

    def decode(self, codes: np.ndarray) -> pd.Series:
        values = pd.Series(self.values, dtype=object)
        if self.dtype == "category":
            return pd.Series(pd.Categorical.from_codes(codes.astype(int), list(self.values)))
        return values.take(codes.astype(int)).reset_index(drop=True).astype(self.dtype)


@dataclass(frozen=True)
class Measure:
    """The model sees it standardised: x, or for a skewed column asinh((x - knee) / width)."""

    name: Name
    kind: str
    dtype: str
    mean: float
    deviation: float
    knee: float
    width: float | None  # None for no bend
    whole: bool
    nonnegative: bool

    def _bent(self, values: np.ndarray) -> np.ndarray:
        return values if self.width is None else np.arcsinh((values - self.knee) / self.width)

    def encode(self, cells: pd.Series) -> np.ndarray:
        return (self._bent(numbers_in(cells, self.name)) - self.mean) / self.deviation

    def log_slope(self, codes: np.ndarray) -> np.ndarray:
        """Turns a log-density of the codes into one of the values."""
        if self.width is None:
            return np.where(np.isnan(codes), np.nan, -math.log(self.deviation))
        bent = codes.astype(float) * self.deviation + self.mean
        return math.log(2 / (self.deviation * self.width)) - np.abs(bent) - np.log1p(np.exp(-2 * np.abs(bent)))

    def values_of(self, codes: np.ndarray, variance: np.ndarray | float = 0.0) -> np.ndarray:
        """The mean value, for normal codes with these means and this variance."""
        bent = codes.astype(float) * self.deviation + self.mean
        if self.width is None:
            return bent
        return self.knee + self.width * np.sinh(bent) * np.exp(self.deviation**2 * variance / 2)

    def tidied(self, values: np.ndarray) -> pd.Series:
        """Whole if the data were, and not negative unless some of them were."""
        values = values.clip(min=0) if self.nonnegative else values
        dtype = pd.api.types.pandas_dtype(self.dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            values = values.clip(limits.min, min(limits.max, 2**62))
        decimals = 0 if self.whole else min(_DIGITS - math.floor(math.log10(self.deviation * (self.width or 1))), 300)
        return pd.Series(values.round(decimals) + 0.0).astype(dtype)

    def decode(self, codes: np.ndarray) -> pd.Series:
        return self.tidied(self.values_of(codes))


Column = Categories | Measure


def with_gaps(cells: pd.Series) -> pd.Series:
    """Empty text becomes missing too."""
    if cells.dtype.kind != "O":
        return cells
    try:
        blanks = [value for value in cells.dropna().unique() if isinstance(value, str) and not value.strip()]
    except TypeError as error:
        raise TypeError(f"Column {cells.name!r}: each argument must be a string or a number ({error}).") from error
    return cells.mask(cells.isin(blanks)) if blanks else cells


def numbers_in(cells: pd.Series, name: Name) -> np.ndarray:
    """NaN for a cell that holds no number."""
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(
            f"Column {name!r} contains infinity at row {np.isinf(values).argmax()}; drop it, or make it NaN."
        )
    return values


def _best_bend(values: np.ndarray) -> tuple[float, float | None]:
    """The knee and width under which the values are likeliest to be normal."""
    values = np.quantile(values, np.linspace(0, 1, min(len(values), _MOST_ROWS_FOR_A_BEND)), method="nearest")
    least, low, lower, middle, upper, high, most = np.quantile(values, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
    spread = min(values.std(), upper - lower or math.inf)
    best: tuple[float, float, float | None] = (_WORTH_OF_A_BEND - math.log(values.std()), 0.0, None)
    for knee in (least - spread, least, low, middle, high, most, most + spread):
        for width in spread * np.array([0.25, 0.5, 1, 2]):
            scaled = (values - knee) / width
            fit = -math.log(np.arcsinh(scaled).std() * width) - np.log(np.hypot(1, scaled)).mean()
            if fit > best[0]:
                best = (fit, float(knee), float(width))
    return best[1:]


def _measure(name: Name, known: pd.Series) -> Measure:
    values = numbers_in(known, name)
    if np.isnan(values).any():
        raise ValueError(f"Column {name!r} holds {known[np.isnan(values)].iloc[0]!r}, so it cannot be gaussian.")
    if np.abs(values).max() > 1e150:
        raise ValueError(f"Column {name!r} has values past 1e150; rescale it.")
    knee, width = _best_bend(values) if values.std() else (0.0, None)
    bent = values if width is None else np.arcsinh((values - knee) / width)
    return Measure(
        name,
        kind="gaussian",
        dtype=str(known.dtype) if known.dtype.kind in "iuf" else "float64",
        mean=float(bent.mean()),
        deviation=float(bent.std()) or 1.0,
        knee=knee,
        width=width,
        whole=bool((values == values.round()).all()),
        nonnegative=bool(values.min() >= 0),
    )


def _in_order(name: Name, known: pd.Series, distinct: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(known.dtype, pd.CategoricalDtype):
        distinct = list(known.cat.remove_unused_categories().cat.categories)
    values = [value.item() if isinstance(value, np.generic) else value for value in distinct]
    if odd := [value for value in values if not isinstance(value, str | int | float)]:
        raise TypeError(f"Column {name!r} holds {odd[0]!r}; each argument must be a string or a number.")
    is_ordered = isinstance(known.dtype, pd.CategoricalDtype)
    return tuple(values if is_ordered else sorted(values, key=lambda value: (isinstance(value, str), value)))


def _check_words(name: Name, known: pd.Series, cure: str) -> None:
    """Refuses text that is unlikely to be meant as categories."""
    counts = known.value_counts()
    words = counts.index.map(str)
    is_word = np.isnan(pd.to_numeric(words.str.replace(",", ""), errors="coerce").to_numpy(float))
    if 0 < 10 * counts[is_word].sum() <= len(known):
        raise ValueError(f"Column {name!r} holds {words[is_word][0]!r} among its numbers. Correct that cell, {cure}")
    if is_word.sum() > MOST_WHOLE_CATEGORIES and words.str.fullmatch(_NUMBER_WITH_A_UNIT).all():
        raise ValueError(f"Column {name!r} holds numbers with a unit, as in {words[0]!r}. Remove the unit, {cure}")
    if len(counts) > max(_FEWEST_IDENTIFIERS, len(known) // 2):
        raise ValueError(
            f"Column {name!r} has {len(counts):,} different values in {len(known):,} rows, so it looks like free text "
            f"or identifiers; {cure}"
        )


def _kind_of(name: Name, known: pd.Series, distinct: int) -> str:
    cure = f"drop the column, or say that it is categorical with columns={{{name!r}: 'categorical'}} or --categorical."
    if known.dtype.kind in "iuf":
        values = numbers_in(known, name)
        whole = (values == values.round()).all()
        if whole and _FEWEST_IDENTIFIERS < distinct == len(values) == np.ptp(values) + 1:
            raise ValueError(f"Column {name!r} numbers the rows, so it looks like identifiers; {cure}")
        if distinct > (min(MOST_WHOLE_CATEGORIES, max(len(values) // 2, 2)) if whole else 2):
            return "gaussian"
    elif known.dtype != "category":
        _check_words(name, known, cure)
    return "binary" if distinct == 2 else "categorical"


def column_like(name: Name, cells: pd.Series, kind: str | None) -> Column:
    """Without a `kind`, it goes by the type and the values."""
    known = with_gaps(cells).dropna()
    if known.empty:
        raise ValueError(f"Every cell of column {name!r} is missing; drop it.")
    if known.dtype.kind in "mMc":
        raise ValueError(f"Column {name!r} has the type {known.dtype}; turn it into real numbers or categories.")
    inferred = known.infer_objects()
    distinct = inferred.unique()
    kind = kind or _kind_of(name, inferred, len(distinct))
    if kind == "gaussian":
        return _measure(name, inferred)
    values = _in_order(name, inferred, distinct)
    if kind == "binary" and len(values) == 1 and values[0] in (0, 1):
        values = (type(values[0])(0), type(values[0])(1))
    if kind == "binary" and len(values) != 2:
        raise ValueError(f"Column {name!r} has {len(values):,} different values, so it cannot be binary.")
    if len(values) > MOST_CATEGORIES:
        raise ValueError(f"Column {name!r} has {len(values):,} categories; at most {MOST_CATEGORIES:,} are allowed.")
    return Categories(name, kind, str(cells.dtype), values)
