"""What each command does. A command returns the report that the command line prints."""

import json
import sys
import time
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import fastrbm
from fastrbm import BernoulliRBM
from fastrbm.cli import survey
from fastrbm.cli.demo import run_demo
from fastrbm.cli.environment import environment, machine, routes
from fastrbm.cli.models import (
    bernoulli_settings,
    column_name,
    describe,
    fitted_layers,
    open_model,
    use_model,
    weights_option,
)
from fastrbm.cli.paths import check_output, check_table_output, emit, read_file, read_inputs, read_weights
from fastrbm.cli.report import Report
from fastrbm.cli.training import chosen_seed
from fastrbm.cli.training import train as train
from fastrbm.errors import check_count, check_number
from fastrbm.files import Preprocessing
from fastrbm.files.table import row_blocks
from fastrbm.runtime.devices import resolve_device

_PICTURES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def transform(options: Namespace) -> Report:
    check_table_output(options)
    model, steps = use_model(options)
    features = model.transform(read_inputs(options, steps)).astype(np.float32, copy=False)
    return emit(features, [f"hidden_{index}" for index in range(features.shape[1])], options)


def _model_with_samples(options: Namespace) -> tuple[Any, Preprocessing]:
    check_count("-n", options.n_samples)
    model, steps = use_model(options)
    if not all(isinstance(layer, BernoulliRBM) for layer in fitted_layers(model)):
        raise ValueError("A ReLU model is deterministic, so it has no samples. Train with --model bernoulli.")
    return model, steps


def sample(options: Namespace) -> Report:
    check_table_output(options)
    model, steps = _model_with_samples(options)
    random_state = np.random.default_rng() if options.seed is None else options.seed
    samples = model.sample(options.n_samples, random_state=random_state).astype(np.uint8)
    return emit(steps.restore(samples), steps.columns, options)


def compare(options: Namespace) -> Report:
    if options.output:
        from fastrbm import plots  # without matplotlib, fail before the sampling

        if Path(options.output).suffix.lower() not in _PICTURES:
            raise ValueError(f"{options.output}: a picture's name must end in one of {', '.join(_PICTURES)}.")
        check_output(options.output, options)
    model, steps = _model_with_samples(options)
    table = read_file(options, **steps.read_options)
    inputs, weights = steps.apply(table), read_weights(options, steps, table)
    if weights is None and (option := weights_option(steps)):
        message = f"The model was trained with {option}, but here each row counts once; --weights-file gives weights."
        warnings.warn(message, stacklevel=1)
    # A model from Python has no preprocessing that would have refused these.
    if model.preprocessing is None and any(block.min() < 0 or block.max() > 1 for block in row_blocks(inputs)):
        raise ValueError(f"{options.file} has values outside 0 to 1, which the model cannot have been trained on.")
    seed = chosen_seed(options)
    samples = model.sample(options.n_samples, random_state=seed)
    result = fastrbm.compare(samples, inputs, data_weight=weights, random_state=seed)
    if not result.binary:
        message = "The data have values between 0 and 1 and samples do not, so distances exceed their baselines."
        warnings.warn(message, stacklevel=1)
    report: Report = {"samples": len(samples), "rows": table.shape[0], "weighted": weights is not None, "seed": seed}
    if options.output:
        plots.comparison(result).savefig(options.output)
        report["output"] = options.output
    if options.json:
        return report | {"binary": result.binary} | result.to_dict()
    print(result, end="\n\n")
    return report


def score(options: Namespace) -> Report:
    model, steps = use_model(options)
    table = read_file(options, **steps.read_options)
    value = model.score(steps.apply(table))
    # A file of several arrays gives the one used in training, unless told otherwise, so the report names it.
    report = {name: value for name, value in table.conventions.items() if name == "variable" and value}
    report.update(rows=table.shape[0], score=value)
    if not isinstance(model, BernoulliRBM):
        return {**report, "mean_squared_error": -value}
    with warnings.catch_warnings(action="ignore"):  # scoring has already said if the directions disagree
        log_z = model.log_partition()
    interval = [value + log_z.value - log_z.upper, value + log_z.value - log_z.lower]
    return {**report, "log_likelihood": value, "interval": interval, "exact": log_z.exact}


def plot(options: Namespace) -> Report:
    from fastrbm import plots

    model, steps = use_model(options)
    target, rows = Path(options.output), None if options.file is None else read_inputs(options, steps)[:12]
    drawings = plots.drawings(model, rows, steps.image_shape)
    if target.suffix.lower() in _PICTURES:
        check_output(target, options)
        plots.sheet(drawings).savefig(target)
        return {"pictures": [str(target)]}
    target.mkdir(parents=True, exist_ok=True)
    for name in drawings:
        check_output(target / f"{name}.png", options)
    for name, draw in drawings.items():
        draw().savefig(target / f"{name}.png")
    return {"pictures": [str(target / f"{name}.png") for name in drawings]}


def info(options: Namespace) -> Report:
    if options.model_file is None:
        return environment(options.device) | routes(options.device)
    model, steps = open_model(options.model_file, "cpu")
    return {
        **describe(model),
        **bernoulli_settings(model),
        "dropped": [column_name(steps, index) for index in steps.dropped if index != steps.weight_column],
        "weights": steps.weight_file if steps.weight_column is None else column_name(steps, steps.weight_column),
        "scale": steps.scale,
        "threshold": steps.threshold,
        "spins": steps.spins,
    }


def check(options: Namespace) -> Report:
    check_number("--seconds", options.seconds, "(0, 86400]")
    if options.output:
        check_output(options.output, options)
    device = resolve_device(options.device)
    cases = survey.cases_for(device, options.shape or [])
    results: Report = {"machine": machine(options.device), **routes(options.device), "rows": []}
    progress = sys.stderr if options.json else sys.stdout
    print(", ".join(f"{name} {value}" for name, value in results["machine"].items() if name != "route"), file=progress)
    start = time.perf_counter()
    for rows in survey.survey(device, cases, options.seconds):
        print(survey.table(rows), file=progress, flush=True)
        results["rows"] += rows
    summary = {"faults": sum(row.get("fault", 0) for row in results["rows"]), "seconds": time.perf_counter() - start}
    if options.output:
        Path(options.output).write_text(json.dumps(results | summary, indent=1) + "\n")
        summary["output"] = options.output
    return results | summary if options.json else summary


def demo(options: Namespace) -> Report:
    return run_demo(options.device, Path(options.output))
