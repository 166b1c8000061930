"""The files that a command reads and writes."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from fastrbm.cli.report import Report
from fastrbm.files import Preprocessing, Table, read_table, weights, write_table
from fastrbm.files.write import check_suffix
from fastrbm.storage.container import check_writable


def read_file(options: Namespace, **remembered: Any) -> Table:
    header = options.header and options.header == "yes"
    return read_table(options.file, variable=options.variable, header=header, decimal=options.decimal, **remembered)


def read_inputs(options: Namespace, steps: Preprocessing) -> Any:
    return steps.apply(read_file(options, **steps.read_options))


def read_weights(options: Namespace, steps: Preprocessing, table: Table) -> np.ndarray | None:
    if options.weights_file is None:
        return steps.weights(table)
    return weights.from_file(options.weights_file, table, options.decimal)


def check_output(path: str | Path, options: Namespace, other_cure: str = "") -> None:
    check_writable(path)
    if os.path.exists(path):
        inputs = [getattr(options, name, None) for name in ("file", "model_file", "weights_file")]
        if any(given and os.path.exists(given) and os.path.samefile(path, given) for given in inputs):
            raise ValueError(f"{path} is an input of this command; choose another -o.")
        if not options.force:
            raise FileExistsError(f"{path} already exists. Pass --force to overwrite it{other_cure}.")


def check_table_output(options: Namespace) -> None:
    if options.output:
        check_suffix(options.output)
        check_output(options.output, options)


def emit(values: np.ndarray, columns: Any, options: Namespace) -> Report:
    report = {"rows": values.shape[0], "columns": values.shape[1]}
    if options.json and not options.output:
        return {**report, "values": values.tolist()}
    write_table(options.output or sys.stdout, values, columns)
    return {**report, "output": options.output} if options.output else {}
