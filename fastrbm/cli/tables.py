"""The commands for an RBM: a model of a table with words and holes, of an alignment or of genotypes."""

import json
import sys
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd
import torch

from fastrbm import RBM
from fastrbm.cli.paths import check_output
from fastrbm.cli.report import Report
from fastrbm.data.columns import with_gaps
from fastrbm.data.sequences import reweighted
from fastrbm.files import Records, Table, read_records, weights, write
from fastrbm.files.columns import select


def _has_header(model: RBM) -> bool:
    return (model.preprocessing or {}).get("header", model._schema.is_named)


def read(options: Namespace, model: RBM | None = None) -> tuple[Records, Any]:
    """Also the rows for the model. Columns with no names are called by their positions, so some may be left out."""
    header = options.header and options.header == "yes"
    if header is None and model is not None and not _has_header(model) and not model._schema.alphabet:
        header = False
    records = read_records(options.file, variable=options.variable, header=header, decimal=options.decimal)
    by_position = model is None or (model._schema.is_named and not _has_header(model))
    is_frame = isinstance(records.data, pd.DataFrame)
    return records, records.data.rename(columns=str) if is_frame and by_position else records.data


def _outline(options: Namespace, rows: Any) -> Table:
    """What the choice of columns and the check of a file of weights need to know."""
    names = tuple(rows.columns) if isinstance(rows, pd.DataFrame) else ("sequence",)
    return Table(options.file, np.broadcast_to(0, (len(rows), len(names))), names)


def _named(options: Namespace, rows: Any, name: str) -> list[str]:
    given = getattr(options, name)
    if given and not isinstance(rows, pd.DataFrame):
        raise ValueError(f"--{name} is for tables; {options.file} is an alignment.")
    chosen = select(_outline(options, rows), [given] if isinstance(given, str) else given, f"--{name}") if given else ()
    return [rows.columns[position] for position in sorted(chosen)]


def read_weights(options: Namespace, rows: Any, model: RBM) -> np.ndarray | None:
    column = (model.preprocessing or {}).get("weights")
    if options.weights_file is not None:
        return weights.from_file(options.weights_file, _outline(options, rows), options.decimal)
    if column is None or column not in rows:
        return None
    return pd.to_numeric(rows[column], errors="coerce").to_numpy(float, na_value=np.nan)


def new_run(options: Namespace, settings: dict[str, Any]) -> tuple[RBM, Any, np.ndarray | None]:
    if options.scale is not None or options.binarize is not None:
        raise ValueError("A mixed model takes values as they are, so it has no --scale or --binarize.")
    if len(options.hidden or []) > 1:
        raise ValueError("A mixed model has one hidden layer, so --hidden takes one width.")
    records, rows = read(options)
    kinds: dict[Any, str] = {name: kind for kind in ("categorical", "gaussian") for name in _named(options, rows, kind)}
    weight_columns, dropped = _named(options, rows, "weights"), _named(options, rows, "drop")
    if len(weight_columns) > 1:
        raise ValueError(f"--weights takes one column, not {len(weight_columns)}.")
    weight_column = weight_columns[0] if weight_columns else None
    model = RBM(*options.hidden or [], columns=kinds or "auto", **settings)
    if isinstance(rows, pd.DataFrame):
        header = all(isinstance(name, str) for name in records.data.columns)
        model.preprocessing = {"header": header, "dropped": dropped, "weights": weight_column}
    row_weights = read_weights(options, rows, model)
    if isinstance(rows, pd.DataFrame):
        rows = rows.drop(columns=[*dropped, *weight_columns])
    return model, rows, row_weights


def check_rows_output(options: Namespace, model: RBM) -> None:
    if options.output:
        write.check_suffix(options.output, write.ALIGNMENTS if model._schema.alphabet else write.FRAMES)
        check_output(options.output, options)


def _emit(rows: Any, options: Namespace, report: Report, **style: Any) -> Report:
    is_frame = isinstance(rows, pd.DataFrame)
    if options.json and not options.output:
        values = json.loads(rows.to_json(orient="values", double_precision=15))
        return report | {"names": list(map(str, rows.columns if is_frame else rows.index)), "values": values}
    if is_frame:
        write.write_frame(options.output or sys.stdout, rows, **style)
    else:
        write.write_fasta(options.output or sys.stdout, rows)
    return report | {"output": options.output} if options.output else {}


def _given(options: Namespace, model: RBM) -> dict[Any, str]:
    names, given = {str(name): name for name in model.kinds_}, {}
    for pair in options.given:
        # A name may hold "=" too.
        name = max((name for name in names if pair.startswith(f"{name}=")), key=len, default=None)
        if name is None:
            raise ValueError(f"--given takes COLUMN=VALUE, not {pair!r}. The first columns are {list(names)[:10]}.")
        given[names[name]] = pair[len(name) + 1 :]
    return given


def sample(options: Namespace, model: RBM, random_state: Any) -> Report:
    check_rows_output(options, model)
    rows = model.sample(options.n_samples, given=_given(options, model), random_state=random_state)
    if model._schema.alphabet:
        rows = pd.Series(rows, [f"sample_{number + 1}" for number in range(len(rows))])
    else:
        rows = pd.DataFrame(rows)
    return _emit(rows, options, {"rows": len(rows)}, header=_has_header(model))


def impute(options: Namespace, model: RBM, random_state: Any) -> Report:
    check_rows_output(options, model)
    records, rows = read(options, model)
    filled = model.impute(rows, draw=options.draw, random_state=random_state)
    if model._schema.alphabet:
        count = sum(old != new for pair in zip(rows, filled, strict=True) for old, new in zip(*pair, strict=True))
        return _emit(pd.Series(filled, rows.index), options, {"rows": len(rows), "filled": count})
    new = np.column_stack([with_gaps(cells).isna() for _, cells in rows.items()]) & filled.notna().to_numpy()
    header = all(isinstance(name, str) for name in records.data.columns)
    report = {"rows": len(rows), "filled": int(new.sum())}
    return _emit(filled, options, report, header=header, source=records.text, new=new)


def write_scores(options: Namespace, rows: Any, scores: np.ndarray) -> None:
    has_names = not isinstance(rows, pd.DataFrame) or rows.index.name is not None
    write.write_frame(
        options.output, pd.DataFrame({"log_likelihood": scores}, rows.index.rename("name") if has_names else None)
    )


def as_numbers(
    model: RBM, rows: Any, row_weights: np.ndarray | None = None, as_trained: bool = False
) -> tuple[Any, Any]:
    """For a comparison: an indicator for each category, and standardised numbers, with missing cells drawn.

    Also the rows' weights. If `as_trained`, sequences get those that training gave them.
    """
    schema, device = model._schema, model._learner.parameters.weight.device
    codes = schema.encode(rows)
    if as_trained and schema.alphabet and model.identity is not None:
        codes, row_weights = reweighted(codes, row_weights, schema.units, model.identity, device)
    source = model._as_units(codes)
    draw = model._with_holes(source, torch.clone, lambda holed, filler: filler.drawn(holed))
    units = model._map_rows(draw, None, source, allow_nan=True).numpy()
    return np.delete(units, schema.units.squares, axis=1), row_weights
