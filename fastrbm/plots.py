"""Pictures of a model and its samples. Each function returns a matplotlib figure, and needs no display."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fastrbm.comparison import Comparison, Sides
from fastrbm.data.sources import open_source
from fastrbm.estimators.rbm import RBM

try:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties
    from matplotlib.patches import PathPatch
    from matplotlib.textpath import TextPath
    from matplotlib.ticker import MaxNLocator
    from matplotlib.transforms import Affine2D
except ImportError as error:
    raise ImportError("Pictures need matplotlib: pip install matplotlib, or install fastrbm's plot extra.") from error

__all__ = ["comparison", "contact_map", "curves", "filters", "logos", "reconstructions", "samples"]

Shape = tuple[int, ...] | None
_ACROSS = 12
_MOST_POINTS = 2000
_SAMPLES_COLOUR, _DATA_COLOUR = "#d55e00", "#0072b2"  # told apart with any colour vision
# Amino acids by their chemistry, and then bases.
_PROTEIN_COLOURS = {"DE": "#d55e00", "HKR": "#0072b2", "FWY": "#e69f00", "NQST": "#cc79a7", "CGP": "#009e73"}
_BASE_COLOURS = {"A": "#009e73", "C": "#0072b2", "G": "#e69f00", "TU": "#d55e00"}
_CURVES = {
    "reconstruction error": ("error",),
    "step size": ("step_size", "visible_step_size"),
    "pseudo-likelihood": ("pseudo_likelihood",),
    "held-out rows": ("validation_score", "training_score"),
}


def _canvas(figure: Any, height: float, width: float = 9) -> Any:
    return Figure(figsize=(width, height), dpi=110, layout="constrained") if figure is None else figure


def _layers(model: Any) -> list[Any]:
    return getattr(model, "layers_", [model])


def _as_images(rows: np.ndarray, shape: Shape) -> np.ndarray | None:
    """(count, height, width, channels), or None for rows that are not pictures. A square width is taken for one."""
    side = math.isqrt(rows.shape[1])
    shape = (
        tuple(n for n in shape if n > 1) if shape else (side, side) if side >= 4 and side**2 == rows.shape[1] else ()
    )
    if len(shape) == 2:
        return rows.reshape(-1, *shape, 1)
    if len(shape) == 3 and 3 in (shape[0], shape[2]):
        return rows.reshape(-1, *shape) if shape[2] == 3 else rows.reshape(-1, *shape).transpose(0, 2, 3, 1)
    return None


def _show(axes: Any, rows: np.ndarray, shape: Shape, title: str, colours: str, low: float, high: float) -> None:
    levels = ((rows - low) / (high - low or 1)).clip(0, 1)
    images = _as_images(levels, shape)
    axes.set_title(title)
    if images is None:
        axes.imshow(levels, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set(xlabel="feature", yticks=[])
        return
    gaps = ((0, -len(images) % _ACROSS), (0, 1), (0, 1), (0, 0))
    tiles = np.pad(images, gaps, constant_values=np.nan if images.shape[3] == 1 else 1)
    grid = np.concatenate([np.concatenate(line, 1) for line in tiles.reshape(-1, _ACROSS, *tiles.shape[1:])])
    axes.imshow(grid[:-1, :-1], cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()


def filters(model: Any, image_shape: Shape = None, count: int = 36, figure: Any = None) -> Any:
    """The strongest hidden units' weights, each on its own scale; red is positive. A stack shows its first layer.

    Args:
        model: A fitted estimator.
        image_shape: (height, width), with three channels first or last if in colour. A square one is guessed.
        count: How many units.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(16))
        >>> fastrbm.plots.filters(model).savefig("filters.png")
    """
    weights, figure = _layers(model)[0].components_, _canvas(figure, 2.7)
    strongest = weights[np.argsort(-np.linalg.norm(weights, axis=1))[:count]]
    scaled = strongest / np.abs(strongest).max(1, keepdims=True).clip(1e-30)
    _show(figure.subplots(), scaled, image_shape, f"Filters ({len(scaled)} of {len(weights)})", "RdBu_r", -1, 1)
    return figure


def reconstructions(model: Any, X: Any, image_shape: Shape = None, figure: Any = None) -> Any:
    """The first rows of X, above what the model makes of them.

    Args:
        model: A fitted estimator.
        X: (rows, features).
        image_shape: (height, width), with three channels first or last if in colour. A square one is guessed.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(16))
        >>> fastrbm.plots.reconstructions(model, np.eye(16)).savefig("reconstructions.png")
    """
    source, figure = open_source(X), _canvas(figure, 2.7)
    rows = source.read(slice(0, _ACROSS)).to("cpu", torch.float32).numpy()
    made = np.asarray(model.inverse_transform(np.asarray(model.transform(rows))))
    for axes, values, title in zip(figure.subplots(2), (rows, made), ("Data", "Reconstructions"), strict=True):
        _show(axes, values, image_shape, title, "gray_r", rows.min(), rows.max())
    return figure


def samples(model: Any, image_shape: Shape = None, count: int = 36, figure: Any = None) -> Any:
    """Draws from a Bernoulli model, the same ones each time.

    Args:
        model: A fitted estimator.
        image_shape: (height, width), with three channels first or last if in colour. A square one is guessed.
        count: How many.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(16))
        >>> fastrbm.plots.samples(model).savefig("samples.png")
    """
    figure = _canvas(figure, 2.7)
    _show(figure.subplots(), model.sample(count, random_state=0), image_shape, "Samples", "gray_r", 0, 1)
    return figure


def curves(model: Any, figure: Any = None) -> Any:
    """Error, step size, pseudo-likelihood and validation score by epoch, as far as the model has them.

    Args:
        model: A fitted estimator.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(16))
        >>> fastrbm.plots.curves(model).savefig("curves.png")
    """
    histories, figure = [layer.history_ for layer in _layers(model)], _canvas(figure, 2.7)
    panels = {title: names for title, names in _CURVES.items() if any(names[0] in history for history in histories)}
    if not panels:
        raise ValueError("This model has no training history to draw.")
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, history in enumerate(histories):
            for name in (name for name in names if name in history):
                values = np.array(history[name], float)
                fresh = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)  # repeats were not measured again
                label = f"layer {index + 1}" if len(histories) > 1 else name.split("_")[0]
                axes.plot(fresh + 1, values[fresh], marker="." if len(fresh) < 30 else "", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if len(axes.lines) > 1:
            axes.legend(fontsize="small")
    return figure


def _stack_letters(axes: Any, heights: np.ndarray, alphabet: str) -> None:
    """`heights` is (sites, letters). The largest stand furthest from 0, and those too small to read are left blank."""
    palette = _PROTEIN_COLOURS if len(alphabet) > 5 else _BASE_COLOURS
    font, least = FontProperties(family="DejaVu Sans", weight="bold"), 0.03 * np.abs(heights).max()
    for site, own in enumerate(heights):
        reached = {True: 0.0, False: 0.0}
        for code in np.argsort(np.abs(own)):
            letter, height, is_above = alphabet[code], abs(own[code]), bool(own[code] > 0)
            bottom = reached[True] if is_above else -reached[False] - height
            reached[is_above] += height
            if height > least and letter.strip():
                shape = TextPath((0, 0), "∅" if letter == "-" else letter, prop=font)
                box = shape.get_extents()
                placing = Affine2D().translate(-box.x0, -box.y0).scale(0.9 / box.width, height / box.height)
                colour = next((colour for letters, colour in palette.items() if letter in letters), "0.25")
                axes.add_artist(
                    PathPatch(placing.translate(site - 0.45, bottom).transform_path(shape), color=colour, lw=0)
                )
    limits = heights.clip(max=0).sum(1).min(), heights.clip(min=0).sum(1).max() or 1
    axes.set(xlim=(-0.6, len(heights) - 0.4), ylim=limits)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def logos(model: Any, count: int = 4, figure: Any = None) -> Any:
    """For a model of an alignment: the letters' frequencies in its samples, above its strongest hidden units' weights.

    Args:
        model: An `RBM` that was fitted to sequences.
        count: How many hidden units.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"])
        >>> fastrbm.plots.logos(model).savefig("logos.png")
    """
    alphabet = model._schema.alphabet if isinstance(model, RBM) else ""
    if not alphabet:
        raise ValueError("Logos are for an RBM that was fitted to an alignment.")
    weights = model.components_.reshape(len(model.components_), -1, len(alphabet))
    strongest = np.argsort(-np.linalg.norm(weights[:, :, alphabet.startswith("-") :], axis=(1, 2)))[:count]
    codes = model._schema.encode(model.sample(1000, n_steps=100, random_state=0))
    shares = (codes[:, :, None] == np.arange(len(alphabet))).mean(0)
    bits = math.log2(len(alphabet)) + (shares * np.log2(shares.clip(1e-9))).sum(1, keepdims=True)
    figure = _canvas(figure, 1.4 * (1 + len(strongest)))
    panels = {"bits": shares * bits} | {f"unit {unit}": weights[unit] for unit in strongest}
    for axes, (label, heights) in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels.items(), strict=True
    ):
        _stack_letters(axes, heights, alphabet)
        axes.set_ylabel(label)
    axes.set_xlabel("site")
    return figure


def contact_map(model: Any, figure: Any = None) -> Any:
    """An `RBM`'s `couplings` between each pair of sites or columns.

    Args:
        model: A fitted `RBM`.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> model = fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"])
        >>> fastrbm.plots.contact_map(model).savefig("contacts.png")
    """
    if not isinstance(model, RBM):
        raise ValueError(f"A contact map is for an RBM; got a {type(model).__name__}.")
    # The correction is for many columns that vary alike. A table's few differ in kind.
    couplings, figure = model.couplings(corrected=bool(model._schema.alphabet)), _canvas(figure, 5, width=6)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(couplings.clip(lower=0), cmap="gray_r", interpolation="nearest"), label="coupling")
    axes.set_title("Couplings")
    if model._schema.is_named and len(couplings) <= 40:
        axes.set_xticks(range(len(couplings)), couplings.columns, rotation=90, fontsize="small", parse_math=False)
        axes.set_yticks(range(len(couplings)), couplings.columns, fontsize="small", parse_math=False)
    return figure


def _blank(axes: Any, reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", color="0.4", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def _agreement(axes: Any, values: Sides, title: str) -> None:
    """The samples' statistics against the data's, which are on the diagonal where they agree."""
    axes.set(title=title, xlabel="data", ylabel="samples")
    if not len(values.data):
        return _blank(axes, "fewer than two\ncolumns vary")
    low, high = float(np.min(values)), float(np.max(values))
    margin = 0.04 * (high - low or abs(high) or 1)
    limits = (low - margin, high + margin)
    if len(values.data) > _MOST_POINTS:  # a density, in which the few strong pairs still show
        density = {"gridsize": 70, "mincnt": 1, "norm": LogNorm(vmin=0.003), "cmap": "gray_r", "linewidths": 0.1}
        axes.hexbin(values.data, values.samples, extent=limits * 2, **density)
    else:
        axes.scatter(values.data, values.samples, s=10, color="0.2", alpha=0.6, linewidths=0)
    axes.plot(limits, limits, color=_DATA_COLOUR, linewidth=0.8)
    axes.set(xlim=limits, ylim=limits)


def _histograms(axes: Any, values: Sides, whole: bool = False) -> None:
    """`whole` numbers get bins of a whole width, or some bins would hold more of them than others."""
    both = np.concatenate(values)
    if whole:
        step = math.ceil((np.ptp(both) + 1) / 40)
        edges = np.arange(both.min() - 0.5, both.max() + step, step)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    else:
        margin = 1e-6 * np.abs(both).max() or 0.5  # so that equal values still span some bins
        edges = np.linspace(both.min() - margin, both.max() + margin, 41)
    for side, colour, label in ((values.data, _DATA_COLOUR, "data"), (values.samples, _SAMPLES_COLOUR, "samples")):
        shares = np.histogram(side, edges)[0] / max(len(side), 1)
        axes.stairs(shares, edges, fill=True, color=colour, alpha=0.55, label=label)
    axes.set_ylabel("share of rows")
    axes.legend(fontsize="small")


def _components(axes: Any, result: Comparison, first: int) -> None:
    """Two principal components from `first` on, or the histogram of the last one."""
    shares = result.explained_variance[first : first + 2]
    labels = [f"component {first + index + 1} ({share:.1%} of variance)" for index, share in enumerate(shares)]
    axes.set(title="Principal components", **dict(zip(("xlabel", "ylabel"), labels, strict=False)))
    if not labels:
        return _blank(axes, "no more components" if len(result.explained_variance) else "the data do not vary")
    if len(labels) == 1:
        return _histograms(axes, Sides(*(side[:, first] for side in result.projections)))
    # As many points of each side, in a mixed order, so that neither hides the other or looks wider for its number.
    random, count = np.random.default_rng(0), min(_MOST_POINTS, max(min(map(len, result.projections)), 300))
    made, real = (random.permutation(side)[:count, first : first + 2] for side in result.projections)
    colours = np.repeat([_SAMPLES_COLOUR, _DATA_COLOUR], [len(made), len(real)])
    order = random.permutation(len(colours))
    axes.scatter(*np.concatenate([made, real])[order].T, c=colours[order], s=7, alpha=0.6, linewidths=0)
    for colour, label in ((_DATA_COLOUR, "data"), (_SAMPLES_COLOUR, "samples")):
        axes.scatter([], [], color=colour, s=20, label=label)
    axes.legend(fontsize="small", handletextpad=0)


def comparison(result: Comparison, figure: Any = None) -> Any:
    """Samples against data: frequencies, pair covariances, nearest rows, principal components, and the figures.

    Args:
        result: From `fastrbm.compare`.
        figure: A matplotlib figure or subfigure to draw in; by default a new one.

    Example:
        >>> X = np.random.default_rng(0).random((200, 16)) < 0.3
        >>> fastrbm.plots.comparison(fastrbm.compare(X[:100], X[100:])).savefig("comparison.png")
    """
    if not isinstance(result, Comparison):
        raise TypeError(f"Expected the result of fastrbm.compare(samples, data); got {type(result).__name__}.")
    figure = _canvas(figure, 7.6, width=12)
    (frequencies, pairs, nearest), (leading, following, table) = figure.subplots(2, 3)
    _agreement(frequencies, result.frequencies, "Column frequencies" if result.binary else "Column means")
    _agreement(pairs, result.covariances, "Pair covariances")
    _histograms(nearest, result.distances, whole=result.binary)
    unit = "columns that differ" if result.binary else "Euclidean distance"
    nearest.set(title="Distance to the nearest (other) data row", xlabel=unit)
    _components(leading, result, 0)
    _components(following, result, 2)
    text = f"{result}\n\nbaseline: the data against themselves"
    table.text(0.45, 0.5, text, family="monospace", ha="center", va="center", ma="left", linespacing=1.7)
    table.set_axis_off()
    return figure


def drawings(model: Any, X: Any = None, image_shape: Shape = None) -> dict[str, Callable[..., Any]]:
    """The pictures that this model can give, each as a function that takes an optional `figure`."""
    found: dict[str, Callable[..., Any]] = {}
    if isinstance(model, RBM):
        found |= {"logos": partial(logos, model)} if model._schema.alphabet else {}
        found["couplings"] = partial(contact_map, model)
    else:
        found["filters"] = partial(filters, model, image_shape)
        found |= {} if X is None else {"reconstructions": partial(reconstructions, model, X, image_shape)}
        if all(hasattr(layer, "sample") for layer in _layers(model)):
            found["samples"] = partial(samples, model, image_shape)
    if model.history_.get("error"):
        found["curves"] = partial(curves, model)
    return found


def sheet(parts: dict[str, Callable[..., Any]]) -> Any:
    """The result of `drawings` as one figure."""
    heights = [{"logos": 7, "couplings": 5}.get(name, 2.5) for name in parts]
    figure = _canvas(None, sum(heights))
    panels = figure.subfigures(len(parts), squeeze=False, height_ratios=heights).ravel()
    for draw, panel in zip(parts.values(), panels, strict=True):
        draw(figure=panel)
    return figure
