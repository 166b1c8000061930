"""How like the data a set of samples is, beside how like itself the data is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.stats import wasserstein_distance

from fastrbm.data.checks import check_values, check_weights
from fastrbm.data.sources import Source, open_source
from fastrbm.errors import check_count
from fastrbm.runtime.devices import CPU
from fastrbm.runtime.seeds import seed_from

# Covariances and principal components come from at most this many rows of each side, and this many columns.
MOST_ROWS = 10_000
MOST_COLUMNS = 1000
# The rows of each side whose nearest data row is sought: fewer where each search is long, or each row is large.
MOST_QUERIES = 1000
FEWEST_QUERIES = 100
QUERY_PRODUCTS = 2**33
QUERY_VALUES = 2**22
# A spread below this share of the values' size is a rounding error.
ROUNDING = 1e-10


class Measure(NamedTuple):
    """A figure of the samples, and the same figure with data rows in their place. None where it is undefined."""

    value: float | None
    baseline: float | None


class Sides(NamedTuple):
    samples: np.ndarray
    data: np.ndarray


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` found. Print it for a table, or draw it with `fastrbm.plots.comparison`.

    Each figure is a pair: its `value`, and the `baseline` that the data reach against themselves. Either is None
    where it is undefined, as a correlation is between constants.

    Attributes:
        frequency_correlation: Pearson's, between the two sides' column means.
        frequency_gap: The largest difference in a column's mean.
        pair_correlation: Pearson's, between the two sides' covariances of each pair of columns.
        pair_slope: Of the samples' covariances on the data's, through 0. Below 1, the samples' are too weak.
        component_spread: On the data's first principal components, the samples' standard deviation over the data's.
        component_distance: The mean Wasserstein distance along those components, in the data's standard deviations.
        nearest_distance: The mean distance to the nearest data row; for the baseline, to the nearest other one.
        copies: The share of samples that equal a data row; for the baseline, of data rows that equal another.
        binary: Whether both sides were bits or spins. Distances then count differing columns; else they are Euclidean.
        frequencies, covariances, projections, distances: What the figures came from, as `samples` and `data` arrays.
        explained_variance: Each principal component's share of the data's variance.
    """

    frequency_correlation: Measure
    frequency_gap: Measure
    pair_correlation: Measure
    pair_slope: Measure
    component_spread: Measure
    component_distance: Measure
    nearest_distance: Measure
    copies: Measure
    binary: bool
    frequencies: Sides = field(repr=False)
    covariances: Sides = field(repr=False)
    projections: Sides = field(repr=False)
    distances: Sides = field(repr=False)
    explained_variance: np.ndarray = field(repr=False)

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        """Each figure's value and baseline, as plain JSON values.

        Example:
            >>> fastrbm.compare(np.eye(4), np.eye(4)).to_dict()["copies"]["value"]
            1.0
        """
        return {name: figure._asdict() for name, figure in vars(self).items() if isinstance(figure, Measure)}

    def __str__(self) -> str:
        lines = [f"{'':21}{'samples':>10}{'baseline':>10}"]
        for name, figure in self.to_dict().items():
            cells = ("-" if number is None else f"{number:.4g}" for number in figure.values())
            lines.append(f"{name.replace('_', ' '):21}" + "".join(f" {cell:>9}" for cell in cells))
        return "\n".join(lines)


def compare(
    samples: Any, data: Any, *, data_weight: Any = None, n_components: int = 4, random_state: Any = 0
) -> Comparison:
    """Compares samples with data: column frequencies, pair covariances, principal components and nearest rows.

    Baselines come from a random split of the data: in halves, or for few samples into a small part and the rest, which
    differ by chance as much as perfect samples would from the whole.

    Frequencies use every row. Covariances and components use at most 10,000 rows a side and 1,000 varying columns.
    The whole data are searched for the nearest rows of at most 1,000 rows a side, and fewer if the data are large.

    Args:
        samples: (rows, features), of any kind that an estimator takes.
        data: (rows, features), likewise. If both sides hold only 0/1 or only ±1, -1 is read as 0.
        data_weight: (rows,): the weights of the data's rows, if the model was trained with some.
        n_components: How many principal components, if the data have that many.
        random_state: The seed of the split and of any subsets.

    Example:
        >>> X = np.tile([[1, 1, 0, 0], [0, 0, 1, 1]], (50, 1))
        >>> shuffled = np.random.default_rng(0).permuted(X, axis=0)  # the right frequencies, and nothing else
        >>> result = fastrbm.compare(shuffled, X)
        >>> result.frequency_gap.value, result.pair_slope.value < 0.2, result.pair_slope.baseline > 0.9
        (0.0, True, True)
    """
    check_count("n_components", n_components)
    random = np.random.default_rng(seed_from(random_state))
    made, real = _open_both(samples, data)
    weights = _scaled_weights(data_weight, real.rows)
    surveys = [_survey(made, "samples"), _survey(real, "data")]
    binary = all(survey.binary for survey in surveys)
    made, real = _as_read(made, binary), _as_read(real, binary)
    extremes = np.concatenate([survey.extremes for survey in surveys])
    varying = np.flatnonzero(np.ptp(extremes.clip(min=0) if binary else extremes, axis=0) > 0)
    return Comparison(
        binary=binary,
        **_frequency_fields(made, real, weights, random),
        **_structure_fields(made, real, weights, _subset(varying, MOST_COLUMNS, random), n_components, random),
        **_nearest_fields(made, real, weights, binary, random),
    )


def _open_both(samples: Any, data: Any) -> tuple[Source, Source]:
    made, real = open_source(samples, "samples"), open_source(data, "data")
    if made.width != real.width:
        raise ValueError(f"samples has {made.width} features, but data has {real.width}; they must match.")
    if hasattr(samples, "columns") and hasattr(data, "columns") and list(samples.columns) != list(data.columns):
        raise ValueError("samples has other columns than data, or another order; pass samples[data.columns].")
    return made, real


def _scaled_weights(data_weight: Any, rows: int) -> np.ndarray:
    try:
        weights = check_weights(data_weight, rows)
    except ValueError as error:
        raise ValueError(str(error).replace("sample_weight", "data_weight")) from None
    return np.ones(rows) if weights is None else weights / weights.max()


class _Survey(NamedTuple):
    extremes: np.ndarray  # each column's least and greatest value, as two rows
    binary: bool


def _survey(source: Source, name: str) -> _Survey:
    """Also refuses values that are not finite."""
    low, high = np.full(source.width, np.inf), np.full(source.width, -np.inf)
    bits = spins = True
    for rows, chunk in source.chunks(CPU):
        check_values(chunk, rows.start, name, unit_interval=False)
        values = chunk.float().numpy()
        low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
        bits = bits and bool(((values == 0) | (values == 1)).all())
        spins = spins and bool((np.abs(values) == 1).all())
    return _Survey(np.stack([low, high]), bits or spins)


def _as_read(source: Source, binary: bool) -> Source:
    """In float32, as a model sees them, so that a copy of a float64 row is still a copy."""
    return source.mapped(lambda rows: rows.clamp(min=0) if binary else rows, source.width, CPU)


def _blocks(source: Source, least_width: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    return ((rows, chunk.numpy()) for rows, chunk in source.chunks(CPU, least_width))


def _gather(source: Source, rows: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
    """These ascending rows, read a few at a time because whole ones may be far wider than `columns`."""
    step = source.chunk_starts(CPU).step
    parts = (rows[start : start + step] for start in range(0, len(rows), step))
    return np.concatenate([source.read(part).numpy()[:, columns] for part in parts])


def _subset(items: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    return items if len(items) <= most else np.sort(random.choice(items, most, replace=False))


def _typical_rows(weights: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """Ascending row numbers that stand for the data with no weights; so a heavy row may repeat."""
    if np.isin(weights, (0, 1)).all():
        return _subset(np.flatnonzero(weights), most, random)
    return np.sort(random.choice(len(weights), most, p=weights / weights.sum()))


def _split(weights: np.ndarray, n_samples: int, random: np.random.Generator) -> np.ndarray | None:
    """Marks the rows that play the samples in a baseline. None if there is only one row.

    With k of n rows marked, 1/k + 1/(n - k) = 1/n_samples + 1/n, so chance plays the same part in a baseline as in
    its value. Halves come closest when the samples are too many for that.
    """
    rows = np.flatnonzero(weights)
    if len(rows) < 2:
        return None
    effective_rows = weights.sum() ** 2 / (weights @ weights)
    share = (1 - math.sqrt(max(1 - 4 * n_samples / (n_samples + effective_rows), 0))) / 2
    marked = np.zeros(len(weights), bool)
    marked[_subset(rows, min(max(round(share * len(rows)), 1), len(rows) // 2), random)] = True
    return marked


def _measures(values: dict[str, float | None], baselines: dict[str, float | None]) -> dict[str, Any]:
    return {name: Measure(value, baselines.get(name)) for name, value in values.items()}


def _correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    if len(first) < 2 or any(np.ptp(side) <= ROUNDING * np.abs(side).max() for side in (first, second)):
        return None
    return float(np.corrcoef(first / np.ptp(first), second / np.ptp(second))[0, 1])


def _means(source: Source, weightings: list[np.ndarray]) -> np.ndarray:
    """A row of column means for each set of row weights, from one pass."""
    weights = np.stack(weightings)
    return sum(weights[:, rows] @ block for rows, block in _blocks(source)) / weights.sum(1, keepdims=True)


def _frequency_figures(made: np.ndarray, real: np.ndarray) -> dict[str, float | None]:
    return {"frequency_correlation": _correlation(made, real), "frequency_gap": float(np.abs(made - real).max())}


def _frequency_fields(made: Source, real: Source, weights: np.ndarray, random: np.random.Generator) -> dict[str, Any]:
    marked = _split(weights, made.rows, random)
    whole, *parts = _means(real, [weights] if marked is None else [weights, weights * marked, weights * ~marked])
    means = Sides(_means(made, [np.ones(made.rows)])[0], whole)
    baselines = _frequency_figures(*parts) if parts else {}
    return {**_measures(_frequency_figures(*means), baselines), "frequencies": means}


@dataclass(frozen=True)
class _Rows:
    """Weighted rows that are few enough to hold."""

    values: np.ndarray
    weights: np.ndarray

    def only(self, marked: np.ndarray) -> "_Rows":
        return _Rows(self.values[marked], self.weights[marked])

    def mean(self) -> np.ndarray:
        # About the first row, so that a constant column is centred to exactly 0.
        origin = self.values[0].astype(float)
        return origin + self.weights @ (self.values - origin) / self.weights.sum()

    def covariance(self) -> np.ndarray:
        scaled = self.values - self.mean()
        scaled *= np.sqrt(self.weights / self.weights.sum())[:, None]
        return scaled.T @ scaled


class _Structure(NamedTuple):
    figures: dict[str, float | None]
    covariances: Sides
    projections: Sides
    explained_variance: np.ndarray


def _principal_axes(covariance: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances, and their axes as columns. Directions in which the data do not vary are left out."""
    width = len(covariance)
    if not covariance.any():
        return np.empty(0), np.empty((width, 0))
    variances, axes = scipy.linalg.eigh(covariance, subset_by_index=[max(width - most, 0), width - 1])
    if not len(variances):  # LAPACK can find none of a cluster of equal ones
        variances, axes = (found[..., -most:] for found in np.linalg.eigh(covariance))
    kept = np.flatnonzero(variances > ROUNDING * variances[-1])[::-1]
    axes = axes[:, kept]
    # A sign is arbitrary; fixing it keeps two pictures of the same data the same way round.
    return variances[kept], axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(len(kept))])


def _structure(made: _Rows, real: _Rows, n_components: int) -> _Structure:
    made_covariance, real_covariance = made.covariance(), real.covariance()
    upper = np.triu_indices(len(real_covariance), 1)
    pairs = Sides(made_covariance[upper], real_covariance[upper])
    variances, axes = _principal_axes(real_covariance, n_components)
    mean = real.mean()
    points = Sides((made.values - mean) @ axes, (real.values - mean) @ axes)
    gaps = [
        wasserstein_distance(made_axis, real_axis, made.weights, real.weights) / math.sqrt(variance)
        for made_axis, real_axis, variance in zip(points.samples.T, points.data.T, variances, strict=True)
    ]
    spread = max(np.trace(axes.T @ made_covariance @ axes), 0)
    correlated = np.abs(pairs.data).max(initial=0) > ROUNDING * real_covariance.max(initial=0)
    figures = {
        "pair_correlation": _correlation(*pairs) if correlated else None,
        "pair_slope": float(pairs.samples @ pairs.data / (pairs.data @ pairs.data)) if correlated else None,
        "component_spread": math.sqrt(spread / variances.sum()) if gaps else None,
        "component_distance": float(np.mean(gaps)) if gaps else None,
    }
    return _Structure(figures, pairs, points, variances / np.trace(real_covariance))


def _structure_fields(
    made: Source, real: Source, weights: np.ndarray, columns: np.ndarray, n_components: int, random: np.random.Generator
) -> dict[str, Any]:
    made_rows = _subset(np.arange(made.rows), MOST_ROWS, random)
    real_rows = np.flatnonzero(weights)
    if len(real_rows) > MOST_ROWS:  # drawn by weight, as an even subset could miss the few heavy rows
        real_rows, kept_weights = np.unique(_typical_rows(weights, MOST_ROWS, random), return_counts=True)
    else:
        kept_weights = weights[real_rows]
    samples = _Rows(_gather(made, made_rows, columns), np.ones(len(made_rows)))
    data = _Rows(_gather(real, real_rows, columns), kept_weights / kept_weights.max())
    found = _structure(samples, data, n_components)
    # The baseline finds its own components: rows spread more on components that were fitted to them.
    marked = _split(data.weights, len(made_rows), random)
    baselines = {} if marked is None else _structure(data.only(marked), data.only(~marked), n_components).figures
    shown = _typical_rows(data.weights, max(len(real_rows), MOST_QUERIES), random)
    return {
        **_measures(found.figures, baselines),
        "covariances": found.covariances,
        "projections": Sides(found.projections.samples, found.projections.data[shown]),
        "explained_variance": found.explained_variance,
    }


def _nearest(queries: np.ndarray, own_rows: np.ndarray, real: Source, usable: np.ndarray, binary: bool) -> np.ndarray:
    """Each query's squared distance to the nearest usable row other than its own. Infinite if there is none."""
    # Products of bits are exact in float32. Other values need float64, and no large offset.
    origin = np.float32(0) if binary else queries[-1].astype(float)
    queries, best = queries - origin, np.full(len(queries), np.inf)
    for rows, block in _blocks(real, least_width=len(queries)):
        block = block - origin
        scores = np.where(usable[rows], np.square(block).sum(1), np.inf) - 2 * (queries @ block.T)
        inside = np.flatnonzero((rows.start <= own_rows) & (own_rows < rows.stop))
        scores[inside, own_rows[inside] - rows.start] = np.inf
        # The products only choose the row. Subtraction measures it, so that a copy is at exactly 0.
        distances = np.square(queries - block[scores.argmin(1)]).sum(1)
        best = np.minimum(best, np.where(np.isfinite(scores.min(1)), distances, np.inf))
    return best


def _nearest_figures(distances: np.ndarray) -> dict[str, float | None]:
    return {"nearest_distance": float(distances.mean()), "copies": float(np.mean(distances == 0))}


def _nearest_fields(
    made: Source, real: Source, weights: np.ndarray, binary: bool, random: np.random.Generator
) -> dict[str, Any]:
    affordable = max(QUERY_PRODUCTS // (real.rows * real.width), FEWEST_QUERIES)
    count = min(MOST_QUERIES, affordable, max(QUERY_VALUES // real.width, 8))
    made_rows = _subset(np.arange(made.rows), count, random)
    real_rows = _typical_rows(weights, count, random)
    distinct, places = np.unique(real_rows, return_inverse=True)
    queries = np.concatenate([_gather(made, made_rows), _gather(real, distinct)])
    squares = _nearest(queries, np.concatenate([np.full(len(made_rows), -1), distinct]), real, weights > 0, binary)
    of_samples, of_data = np.split(squares if binary else np.sqrt(squares), [len(made_rows)])
    distances = Sides(of_samples, of_data[places] if np.isfinite(of_data).all() else np.empty(0))
    baselines = _nearest_figures(distances.data) if len(distances.data) else {}
    return {**_measures(_nearest_figures(distances.samples), baselines), "distances": distances}
