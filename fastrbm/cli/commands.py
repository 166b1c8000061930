"""What each command does. A command returns the report that the command line prints."""

import json
import os
import sys
import time
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, load
from fastrbm.cli import survey
from fastrbm.cli.demo import run_demo
from fastrbm.cli.environment import environment, machine, routes
from fastrbm.errors import TrainingWarning, check_number
from fastrbm.files import Preprocessing, Table, read_table, write_table
from fastrbm.files.table import row_blocks
from fastrbm.files.write import check_suffix
from fastrbm.runtime.devices import resolve_device
from fastrbm.storage.container import check_writable

Report = dict[str, Any]


def _read(options: Namespace, **remembered: Any) -> Table:
    header = options.header and options.header == "yes"
    return read_table(options.file, variable=options.variable, header=header, decimal=options.decimal, **remembered)


def _layers(model: Any) -> list[Any]:
    return model.layers_ if isinstance(model, DeepBeliefNetwork) else [model]


def _finished(model: Any) -> bool:
    every = model._layers if isinstance(model, DeepBeliefNetwork) else [model]
    return all(layer.__sklearn_is_fitted__() and (not layer._progress or layer._progress.finished) for layer in every)


def _open_model(path: str, device: str) -> tuple[Any, Preprocessing]:
    model = load(path, device)
    if isinstance(model, ReluLayer):
        raise ValueError(f"{path} holds a supervised ReluLayer; use it from Python.")
    if model.preprocessing is not None:
        return model, Preprocessing.from_dict(model.preprocessing)
    names, width = tuple(getattr(model, "feature_names_in_", ())) or None, model.n_features_in_
    return model, Preprocessing(width, names, read_options={"width": width})


def _use_model(options: Namespace) -> tuple[Any, Preprocessing]:
    model, steps = _open_model(options.model_file, options.device)
    vars(model).pop("feature_names_in_", None)  # the preprocessing matches columns by name instead
    if not _finished(model):
        message = f"The training of {options.model_file} was interrupted; `train --resume` finishes it."
        warnings.warn(message, TrainingWarning, stacklevel=1)
    return model, steps


def _inputs(options: Namespace, steps: Preprocessing) -> Any:
    return steps.apply(_read(options, **steps.read_options))


def _check_output(path: str | Path, options: Namespace, other_cure: str = "") -> None:
    check_writable(path)
    if os.path.exists(path):
        inputs = [getattr(options, name, None) for name in ("file", "model_file")]
        if any(given and os.path.exists(given) and os.path.samefile(path, given) for given in inputs):
            raise ValueError(f"{path} is an input of this command; choose another -o.")
        if not options.force:
            raise FileExistsError(f"{path} already exists. Pass --force to overwrite it{other_cure}.")


def _check_table_output(options: Namespace) -> None:
    if options.output:
        check_suffix(options.output)
        _check_output(options.output, options)


def _emit(values: np.ndarray, columns: Any, options: Namespace) -> Report:
    report = {"rows": values.shape[0], "columns": values.shape[1]}
    if options.json and not options.output:
        return {**report, "values": values.tolist()}
    write_table(options.output or sys.stdout, values, columns)
    return {**report, "output": options.output} if options.output else {}


def _describe(model: Any) -> Report:
    layers = _layers(model)
    report = {
        "model": "bernoulli" if isinstance(layers[0], BernoulliRBM) else "relu",
        "features": model.n_features_in_,
        "hidden": [len(layer.intercept_hidden_) for layer in layers],
        "epochs": [layer.n_iter_ for layer in layers],
        "finished": _finished(model),
        "constant_features": len(layers[0].diagnostics_.get("constant_features", [])),
        "idle_units": [len(layer.diagnostics_.get("idle_units", [])) for layer in layers],
    }
    if layers[0]._progress:
        report["seed"] = model.random_state if isinstance(model, DeepBeliefNetwork) else layers[0]._progress.seed
    if any(layer.route_ for layer in layers):
        report["route"] = [layer.route_ for layer in layers]
    for name in ("error", "pseudo_likelihood"):
        if figures := [layer.history_[name][-1] for layer in layers if layer.history_.get(name)]:
            report[f"training_{name}"] = figures
    return report


def _is_binary(rows: Any) -> bool:
    return any(all(np.isin(block, pair).all() for block in row_blocks(rows)) for pair in ((0, 1), (-1, 1)))


def _choose(table: Table, options: Namespace, binary: bool) -> Preprocessing:
    given = {name: getattr(options, name) for name in ("drop", "keep", "scale", "binarize")}
    return Preprocessing.choose(table, binary_model=binary, **given)


def _new_model(options: Namespace) -> tuple[Any, Any]:
    table = _read(options, width=options.width)
    binary = options.model == "bernoulli"
    steps = _choose(table, options, binary)
    inputs = steps.apply(table)
    if options.model is None and options.scale != "standard" and _is_binary(inputs):
        binary, steps = True, _choose(table, options, True)
        inputs = steps.apply(table)
    kind, widths = BernoulliRBM if binary else ReluRBM, options.hidden or [256]
    model: Any = kind(widths[0]) if len(widths) == 1 else DeepBeliefNetwork([kind(width) for width in widths])
    seed = int(np.random.default_rng().integers(2**31)) if options.seed is None else options.seed
    given = {"n_iter": options.epochs, "batch_size": options.batch_size, "random_state": seed}
    model.set_params(**{name: value for name, value in given.items() if value is not None})
    model.preprocessing = steps.to_dict()
    return model, inputs


def _interrupted_model(options: Namespace) -> tuple[Any, Any]:
    model, steps = _open_model(options.output, options.device)
    layers = model._layers if isinstance(model, DeepBeliefNetwork) else [model]
    stored = {
        "hidden": [layer.n_components for layer in layers],
        "model": _describe(model)["model"],
        "epochs": model.n_iter,
        "batch_size": model.batch_size,
        "seed": model.random_state,
    }
    for name, value in stored.items():
        if getattr(options, name) not in (None, value):
            raise ValueError(
                f"{options.output} was started with --{name.replace('_', '-')} {value}; --resume cannot change it."
            )
    table = _read(options, **steps.read_options)
    if options.drop or options.scale is not None or options.binarize is not None:
        asked = _choose(table, options, steps.binary_model)
        if (asked.dropped, asked.scale, asked.threshold) != (steps.dropped, steps.scale, steps.threshold):
            raise ValueError(f"{options.output} was started with other preprocessing; --resume cannot change it.")
    return model, steps.apply(table)


def train(options: Namespace) -> Report:
    if not options.resume:
        _check_output(options.output, options, ", or --resume to finish its training")
    model, inputs = (_interrupted_model if options.resume else _new_model)(options)
    model.set_params(
        verbose=not options.quiet, device=options.device, distributed=int(os.getenv("WORLD_SIZE", "1")) > 1
    )
    start = time.perf_counter()
    try:
        run = model.resume if options.resume else model.fit
        run(inputs, checkpoint=options.output, checkpoint_seconds=options.checkpoint_seconds)
    except (KeyboardInterrupt, SystemExit):
        if os.path.exists(options.output):
            print(f"fastrbm: stopped. Add --resume to go on from {options.output}.", file=sys.stderr)
        raise
    report = {
        **_describe(model),
        "rows": inputs.shape[0],
        "seconds": time.perf_counter() - start,
        "output": options.output,
    }
    return report if int(os.getenv("RANK", "0")) == 0 else {}


def transform(options: Namespace) -> Report:
    _check_table_output(options)
    model, steps = _use_model(options)
    features = model.transform(_inputs(options, steps)).astype(np.float32, copy=False)
    return _emit(features, [f"hidden_{index}" for index in range(features.shape[1])], options)


def sample(options: Namespace) -> Report:
    _check_table_output(options)
    model, steps = _use_model(options)
    if not all(isinstance(layer, BernoulliRBM) for layer in _layers(model)):
        raise ValueError("A ReLU model is deterministic, so it has no samples. Train with --model bernoulli.")
    random_state = np.random.default_rng() if options.seed is None else options.seed
    samples = model.sample(options.n_samples, random_state=random_state).astype(np.uint8)
    return _emit(steps.restore(samples), steps.columns, options)


def score(options: Namespace) -> Report:
    model, steps = _use_model(options)
    table = _read(options, **steps.read_options)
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

    model, steps = _use_model(options)
    target, rows = Path(options.output), None if options.file is None else _inputs(options, steps)[:12]
    drawings = plots.drawings(model, rows, steps.image_shape)
    if target.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        _check_output(target, options)
        plots.sheet(drawings).savefig(target)
        return {"pictures": [str(target)]}
    target.mkdir(parents=True, exist_ok=True)
    for name in drawings:
        _check_output(target / f"{name}.png", options)
    for name, draw in drawings.items():
        draw().savefig(target / f"{name}.png")
    return {"pictures": [str(target / f"{name}.png") for name in drawings]}


def info(options: Namespace) -> Report:
    if options.model_file is None:
        return environment(options.device) | routes(options.device)
    model, steps = _open_model(options.model_file, "cpu")
    dropped = [steps.source_columns[index] if steps.source_columns else index for index in steps.dropped]
    return {
        **_describe(model),
        "dropped": dropped,
        "scale": steps.scale,
        "threshold": steps.threshold,
        "spins": steps.spins,
    }


def check(options: Namespace) -> Report:
    check_number("--seconds", options.seconds, "(0, 86400]")
    if options.output:
        _check_output(options.output, options)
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
