"""`fastrbm train`: a new run from the options, or an interrupted one that the options must agree with."""

import os
import sys
import time
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastrbm import RBM, BernoulliRBM, DeepBeliefNetwork, ReluRBM
from fastrbm.cli import tables
from fastrbm.cli.models import all_layers, bernoulli_settings, describe, open_model, weights_option
from fastrbm.cli.options import BERNOULLI_SETTINGS, flag
from fastrbm.cli.paths import check_output, read_file, read_weights
from fastrbm.cli.report import Report
from fastrbm.errors import check_count, check_number
from fastrbm.files import Preprocessing, Table
from fastrbm.files.columns import select
from fastrbm.files.layout import NoNumbers
from fastrbm.files.records import record_format
from fastrbm.files.table import row_blocks
from fastrbm.files.weights import choose_column, find_column


class _Run(NamedTuple):
    model: Any
    inputs: Any
    weights: np.ndarray | None


def chosen_seed(options: Namespace) -> int:
    """The user's, or a fresh one that is short enough to report."""
    return int(np.random.default_rng().integers(2**31)) if options.seed is None else options.seed


def _is_binary(rows: Any) -> bool:
    return any(all(np.isin(block, pair).all() for block in row_blocks(rows)) for pair in ((0, 1), (-1, 1)))


def _choose(table: Table, options: Namespace, binary: bool, weights: str | int | None) -> Preprocessing:
    given = {name: getattr(options, name) for name in ("drop", "keep", "scale", "binarize")}
    return Preprocessing.choose(table, binary_model=binary, weights=weights, **given)


def _given_settings(options: Namespace) -> dict[str, Any]:
    return {name: value for name in BERNOULLI_SETTINGS if (value := getattr(options, name)) is not None}


def _check_settings(options: Namespace) -> None:
    """Before a large file is read, and under the names that the user typed."""
    for name, value in _given_settings(options).items():
        if interval := BERNOULLI_SETTINGS[name].interval:
            check_number(flag(name), value, interval)
        else:
            check_count(flag(name), value)
    if options.model == "relu":
        _refuse_settings(options, "--model relu computes its own step, and has no chains or priors")


def _refuse_settings(options: Namespace, reason: str) -> None:
    if given := _given_settings(options):
        raise ValueError(f"Only a Bernoulli or mixed model takes {', '.join(map(flag, given))}; {reason}.")


def _needs_mixed_model(table: Table, options: Namespace) -> bool:
    """Whether the columns that are to be learnt have words or holes, or are genotypes."""
    left_out = select(table, options.drop, "--drop")
    if options.weights is not None:
        left_out.add(choose_column(table, options.weights))
    kept = np.setdiff1d(np.arange(table.shape[1]), list(left_out))
    if np.isin(kept, list(table.flaws)).any() or np.isnan(table.extremes[:, kept]).any():
        return True
    is_in_range = len(kept) and table.extremes[0, kept].min() == 0 and table.extremes[1, kept].max() == 2
    return bool(is_in_range) and all(np.isin(block[:, kept], (0, 1, 2)).all() for block in row_blocks(table.values))


def _table_of_numbers(options: Namespace) -> Table | None:
    """None if the model is to be a mixed one."""
    is_records = record_format(options.file, options.variable) is not None
    if options.model not in (None, "mixed") and (is_records or options.categorical or options.gaussian):
        raise ValueError(
            f"Only a mixed model takes {'this kind of file' if is_records else 'kinds of column'}; leave out --model."
        )
    if options.model == "mixed" or is_records or options.categorical or options.gaussian:
        return None
    may_mix = options.model is None and options.scale is None and options.binarize is None
    may_mix = may_mix and len(options.hidden or []) <= 1
    try:
        table = read_file(options, width=options.width)
    except NoNumbers:
        if may_mix:
            return None
        raise
    return None if may_mix and _needs_mixed_model(table, options) else table


def _new_run(options: Namespace) -> _Run:
    table = _table_of_numbers(options)
    settings = {BERNOULLI_SETTINGS[name].parameter: value for name, value in _given_settings(options).items()}
    run = _Run(*tables.new_run(options, settings)) if table is None else _run_on_numbers(table, options, settings)
    given = {"n_iter": options.epochs, "batch_size": options.batch_size, "random_state": chosen_seed(options)}
    run.model.set_params(**{name: value for name, value in given.items() if value is not None})
    return run


def _run_on_numbers(table: Table, options: Namespace, settings: dict[str, Any]) -> _Run:
    binary = options.model == "bernoulli"
    steps = _choose(table, options, binary, options.weights)
    inputs = steps.apply(table)
    if options.model is None and options.scale != "standard" and _is_binary(inputs):
        binary, steps = True, _choose(table, options, True, options.weights)
        inputs = steps.apply(table)
    if not binary:
        _refuse_settings(options, "data that are not 0/1 or ±1 get a ReLU one unless you pass --model bernoulli")
    layers = [BernoulliRBM(width, **settings) if binary else ReluRBM(width) for width in options.hidden or [256]]
    model: Any = layers[0] if len(layers) == 1 else DeepBeliefNetwork(layers)
    weight_file = options.weights_file and os.path.basename(options.weights_file)
    model.preprocessing = replace(steps, weight_file=weight_file).to_dict()
    return _Run(model, inputs, read_weights(options, steps, table))


def _check_same_settings(options: Namespace, model: Any) -> None:
    settings = bernoulli_settings(model)
    if not settings:
        _refuse_settings(options, f"{options.output} holds a ReLU one")
    stored = {
        "hidden": [layer.n_components for layer in all_layers(model)],
        "model": describe(model)["model"],
        "epochs": model.n_iter,
        "batch_size": model.batch_size,
        "seed": model.random_state,
        **settings,
    }
    for name, value in stored.items():
        if getattr(options, name) not in (None, value):
            raise ValueError(f"{options.output} was started with {flag(name)} {value}; --resume cannot change it.")


def _weight_position(steps: Preprocessing, table: Table) -> int | None:
    return find_column(table, steps.source_columns, steps.source_width, steps.weight_column)


def _same_weights(options: Namespace, model: Any, steps: Preprocessing, table: Table) -> np.ndarray | None:
    """Checks where the weights come from. The model itself notices if their values have changed."""
    started = f"{options.output} was started with {weights_option(steps) or 'no row weights'}"
    other_column = options.weights is not None and choose_column(table, options.weights) != _weight_position(
        steps, table
    )
    # A run that began in Python has no record of its weights.
    other_file = options.weights_file is not None and steps.weight_file is None and model.preprocessing is not None
    if other_column or other_file:
        raise ValueError(f"{started}; --resume cannot change it.")
    weights = read_weights(options, steps, table)
    if weights is None and weights_option(steps):
        cure = "pass that option again" if steps.weight_file else f"{options.file} lacks that column"
        raise ValueError(f"{started}, and --resume needs the same weights; {cure}.")
    return weights


def _interrupted_run(options: Namespace) -> _Run:
    model, steps = open_model(options.output, options.device)
    _check_same_settings(options, model)
    if isinstance(model, RBM):  # which notices if its rows or their weights have changed
        rows = tables.read(options, model)[1]
        return _Run(model, rows, tables.read_weights(options, rows, model))
    table = read_file(options, **steps.read_options)
    weights = _same_weights(options, model, steps, table)
    if options.drop or options.scale is not None or options.binarize is not None:
        asked = _choose(table, options, steps.binary_model, _weight_position(steps, table))
        if (asked.dropped, asked.scale, asked.threshold) != (steps.dropped, steps.scale, steps.threshold):
            raise ValueError(f"{options.output} was started with other preprocessing; --resume cannot change it.")
    return _Run(model, steps.apply(table), weights)


def train(options: Namespace) -> Report:
    _check_settings(options)
    if not options.resume:
        check_output(options.output, options, ", or --resume to finish its training")
    model, inputs, weights = (_interrupted_run if options.resume else _new_run)(options)
    model.set_params(
        verbose=not options.quiet, device=options.device, distributed=int(os.getenv("WORLD_SIZE", "1")) > 1
    )
    start = time.perf_counter()
    try:
        run = model.resume if options.resume else model.fit
        run(inputs, sample_weight=weights, checkpoint=options.output, checkpoint_seconds=options.checkpoint_seconds)
    except (KeyboardInterrupt, SystemExit):
        if os.path.exists(options.output):
            print(f"fastrbm: stopped. Add --resume to go on from {options.output}.", file=sys.stderr)
        raise
    report = {
        **describe(model),
        "rows": inputs.shape[0],
        "seconds": time.perf_counter() - start,
        "output": options.output,
    }
    return report if int(os.getenv("RANK", "0")) == 0 else {}
