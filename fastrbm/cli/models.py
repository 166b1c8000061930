"""Opens and describes model files."""

import warnings
from argparse import Namespace
from collections import Counter
from typing import Any

from fastrbm import RBM, BernoulliRBM, DeepBeliefNetwork, ReluLayer, load
from fastrbm.cli.options import BERNOULLI_SETTINGS
from fastrbm.cli.report import Report
from fastrbm.errors import TrainingWarning
from fastrbm.files import Preprocessing


def fitted_layers(model: Any) -> list[Any]:
    return model.layers_ if isinstance(model, DeepBeliefNetwork) else [model]


def all_layers(model: Any) -> list[Any]:
    """With those that an interrupted stack has yet to train."""
    return model._layers if isinstance(model, DeepBeliefNetwork) else [model]


def _finished(model: Any) -> bool:
    every = all_layers(model)
    return all(layer.__sklearn_is_fitted__() and (not layer._progress or layer._progress.finished) for layer in every)


def open_model(path: str, device: str) -> tuple[Any, Preprocessing]:
    model = load(path, device)
    if isinstance(model, ReluLayer):
        raise ValueError(f"{path} holds a supervised ReluLayer; use it from Python.")
    if model.preprocessing is not None and not isinstance(model, RBM):  # which knows its own columns
        return model, Preprocessing.from_dict(model.preprocessing)
    names, width = tuple(getattr(model, "feature_names_in_", ())) or None, model.n_features_in_
    return model, Preprocessing(width, names, read_options={"width": width})


def use_model(options: Namespace) -> tuple[Any, Preprocessing]:
    model, steps = open_model(options.model_file, options.device)
    vars(model).pop("feature_names_in_", None)  # the preprocessing matches columns by name instead
    if not _finished(model):
        message = f"The training of {options.model_file} was interrupted; `train --resume` finishes it."
        warnings.warn(message, TrainingWarning, stacklevel=1)
    return model, steps


def describe(model: Any) -> Report:
    layers = fitted_layers(model)
    report = {
        "model": {"RBM": "mixed", "BernoulliRBM": "bernoulli", "ReluRBM": "relu"}[layers[0]._kind],
        "features": model.n_features_in_,
        "hidden": [len(layer.intercept_hidden_) for layer in layers],
        "epochs": [layer.n_iter_ for layer in layers],
        "finished": _finished(model),
        "constant_features": len(layers[0].diagnostics_.get("constant_features", [])),
        "idle_units": [len(layer.diagnostics_.get("idle_units", [])) for layer in layers],
    }
    if isinstance(model, RBM):
        report["columns"] = dict(Counter(model.kinds_.values()))
        report |= {"alphabet": model._schema.alphabet} if model._schema.alphabet else {}
    if layers[0]._progress:
        report["seed"] = model.random_state if isinstance(model, DeepBeliefNetwork) else layers[0]._progress.seed
    if any(layer.route_ for layer in layers):
        report["route"] = [layer.route_ for layer in layers]
    for name in ("error", "pseudo_likelihood"):
        if figures := [layer.history_[name][-1] for layer in layers if layer.history_.get(name)]:
            report[f"training_{name}"] = figures
    return report


def bernoulli_settings(model: Any) -> dict[str, Any]:
    """The values of `train`'s Bernoulli options. Layers that were made in Python may differ, which gives a list."""
    layers = [layer for layer in all_layers(model) if isinstance(layer, BernoulliRBM | RBM)]
    settings = {}
    for name, setting in BERNOULLI_SETTINGS.items() if layers else ():
        values = [getattr(layer, setting.parameter) for layer in layers]
        values = ["a schedule" if callable(value) else value for value in values]
        settings[name] = values[0] if len(set(values)) == 1 else values
    return settings


def column_name(steps: Preprocessing, position: int) -> str | int:
    return steps.source_columns[position] if steps.source_columns else position


def weights_option(steps: Preprocessing) -> str | None:
    """The option that gave the training rows their weights, if any did."""
    if steps.weight_column is not None:
        return f"--weights {column_name(steps, steps.weight_column)}"
    return steps.weight_file and f"--weights-file {steps.weight_file}"
