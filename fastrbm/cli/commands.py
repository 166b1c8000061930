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
from fastrbm import RBM, BernoulliRBM
from fastrbm.cli import survey, tables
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
from fastrbm.files.write import FRAMES, check_suffix
from fastrbm.runtime.devices import resolve_device

_PICTURES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def transform(options: Namespace) -> Report:
    check_table_output(options)
    model, steps = use_model(options)
    rows = tables.read(options, model)[1] if isinstance(model, RBM) else read_inputs(options, steps)
    features = model.transform(rows).astype(np.float32, copy=False)
    return emit(features, [f"hidden_{index}" for index in range(features.shape[1])], options)


def _model_with_samples(options: Namespace) -> tuple[Any, Preprocessing]:
    check_count("-n", options.n_samples)
    model, steps = use_model(options)
    if not all(isinstance(layer, BernoulliRBM | RBM) for layer in fitted_layers(model)):
        raise ValueError("A ReLU model is deterministic, so it has no samples. Train with --model bernoulli or mixed.")
    return model, steps


def sample(options: Namespace) -> Report:
    model, steps = _model_with_samples(options)
    random_state = chosen_seed(options)
    if isinstance(model, RBM):
        return tables.sample(options, model, random_state)
    if options.given:
        raise ValueError("Only a mixed model takes --given. Train with --model mixed.")
    check_table_output(options)
    samples = model.sample(options.n_samples, random_state=random_state).astype(np.uint8)
    return emit(steps.restore(samples), steps.columns, options)


def impute(options: Namespace) -> Report:
    model, _ = use_model(options)
    if not isinstance(model, RBM):
        raise ValueError("Only a mixed model fills in a file. Train with --model mixed.")
    return tables.impute(options, model, chosen_seed(options))


def _compared_rows(options: Namespace, model: Any, steps: Preprocessing) -> tuple[Any, np.ndarray | None]:
    if isinstance(model, RBM):
        rows = tables.read(options, model)[1]
        return tables.as_numbers(model, rows, tables.read_weights(options, rows, model), as_trained=True)
    table = read_file(options, **steps.read_options)
    inputs, weights = steps.apply(table), read_weights(options, steps, table)
    if weights is None and (option := weights_option(steps)):
        message = f"The model was trained with {option}, but here each row counts once; --weights-file gives weights."
        warnings.warn(message, stacklevel=1)
    # A model from Python has no preprocessing that would have refused these.
    if model.preprocessing is None and any(block.min() < 0 or block.max() > 1 for block in row_blocks(inputs)):
        raise ValueError(f"{options.file} has values outside 0 to 1, which the model cannot have been trained on.")
    return inputs, weights


def compare(options: Namespace) -> Report:
    if options.output:
        from fastrbm import plots  # without matplotlib, fail before the sampling

        if Path(options.output).suffix.lower() not in _PICTURES:
            raise ValueError(f"{options.output}: a picture's name must end in one of {', '.join(_PICTURES)}.")
        check_output(options.output, options)
    model, steps = _model_with_samples(options)
    inputs, weights = _compared_rows(options, model, steps)
    seed = chosen_seed(options)
    samples = model.sample(options.n_samples, random_state=seed)
    samples = tables.as_numbers(model, samples)[0] if isinstance(model, RBM) else samples
    result = fastrbm.compare(samples, inputs, data_weight=weights, random_state=seed)
    if not (result.binary or isinstance(model, RBM)):
        message = "The data have values between 0 and 1 and samples do not, so distances exceed their baselines."
        warnings.warn(message, stacklevel=1)
    report: Report = {"samples": len(samples), "rows": inputs.shape[0], "weighted": weights is not None, "seed": seed}
    if options.output:
        plots.comparison(result).savefig(options.output)
        report["output"] = options.output
    if options.json:
        return report | {"binary": result.binary} | result.to_dict()
    print(result, end="\n\n")
    return report


def _score_of_mixed_model(options: Namespace, model: RBM) -> Report:
    if options.output:
        check_suffix(options.output, FRAMES)
        check_output(options.output, options)
    rows = tables.read(options, model)[1]
    scores = model.log_likelihood(rows)
    report: Report = {"rows": len(rows), "score": float(scores.mean(dtype=float))}
    if options.output:
        tables.write_scores(options, rows, scores)
        report["output"] = options.output
    return report


def score(options: Namespace) -> Report:
    model, steps = use_model(options)
    if isinstance(model, RBM):
        report = _score_of_mixed_model(options, model)
    elif options.output:
        raise ValueError("Only a mixed model writes each row's score; leave out -o.")
    else:
        table = read_file(options, **steps.read_options)
        # A file of several arrays gives the one used in training, unless told otherwise, so the report names it.
        report = {name: value for name, value in table.conventions.items() if name == "variable" and value}
        report.update(rows=table.shape[0], score=model.score(steps.apply(table)))
    value = report["score"]
    if not isinstance(model, BernoulliRBM | RBM):
        return {**report, "mean_squared_error": -value}
    with warnings.catch_warnings(action="ignore"):  # scoring has already said if the directions disagree
        log_z = model.log_partition()
    interval = [value + log_z.value - log_z.upper, value + log_z.value - log_z.lower]
    return {**report, "log_likelihood": value, "interval": interval, "exact": log_z.exact}


def plot(options: Namespace) -> Report:
    from fastrbm import plots

    model, steps = use_model(options)
    target = Path(options.output)
    rows = None if options.file is None or isinstance(model, RBM) else read_inputs(options, steps)[:12]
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
    if isinstance(model, RBM):
        read = {name: value for name, value in (model.preprocessing or {}).items() if name != "header"}
        return describe(model) | bernoulli_settings(model) | read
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
