"""Pictures of a model. Each function returns a matplotlib figure, and needs no display."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fastrbm.data.sources import open_source

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Pictures need matplotlib: pip install matplotlib, or install fastrbm's plot extra.") from error

__all__ = ["curves", "filters", "reconstructions", "samples"]

Shape = tuple[int, ...] | None
_ACROSS = 12
_CURVES = {
    "reconstruction error": ("error",),
    "step size": ("step_size", "visible_step_size"),
    "pseudo-likelihood": ("pseudo_likelihood",),
    "held-out rows": ("validation_score", "training_score"),
}


def _canvas(figure: Any, height: float) -> Any:
    return Figure(figsize=(9, height), dpi=110, layout="constrained") if figure is None else figure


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


def drawings(model: Any, X: Any = None, image_shape: Shape = None) -> dict[str, Callable[..., Any]]:
    """The pictures that this model can give, each as a function that takes an optional `figure`."""
    found: dict[str, Callable[..., Any]] = {"filters": partial(filters, model, image_shape)}
    if X is not None:
        found["reconstructions"] = partial(reconstructions, model, X, image_shape)
    if all(hasattr(layer, "sample") for layer in _layers(model)):
        found["samples"] = partial(samples, model, image_shape)
    if model.history_.get("error"):
        found["curves"] = partial(curves, model)
    return found


def sheet(parts: dict[str, Callable[..., Any]]) -> Any:
    """The result of `drawings` as one figure."""
    figure = _canvas(None, 2.5 * len(parts))
    for draw, panel in zip(parts.values(), figure.subfigures(len(parts), squeeze=False).ravel(), strict=True):
        draw(figure=panel)
    return figure
