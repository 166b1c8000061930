"""What a call of fit, partial_fit or resume was given, and the checks of it that every estimator shares."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fastrbm.data.checks import Scan, check_weights
from fastrbm.data.feed import make_resident
from fastrbm.data.schema import Schema, as_units
from fastrbm.data.sources import Source
from fastrbm.data.training_set import RankData
from fastrbm.errors import check_number
from fastrbm.learners.learner import Settings
from fastrbm.ops.checks import MOST_ROWS, MOST_UNITS
from fastrbm.runtime.devices import require_memory
from fastrbm.storage.container import FilePath, check_writable
from fastrbm.training.loop import Checkpoints


class Call(NamedTuple):
    method: Literal["fit", "partial_fit", "resume"]
    X: Any
    y: Any
    sample_weight: Any
    validation: Any = None
    checkpoints: Checkpoints | None = None
    needs_whole_rows: bool = False  # even if the model could take missing cells


class Opened(NamedTuple):
    """A call's data. Each list holds the inputs, then any targets."""

    sources: list[Source]
    validation: list[Source]
    hidden: int  # the width of the layer to train
    schema: Schema | None = None  # whose codes the inputs are
    weights: np.ndarray | None = None  # in place of the caller's


def checkpoints_for(save: Callable[[FilePath], None], path: FilePath | None, seconds: float) -> Checkpoints | None:
    if path is None:
        return None
    check_number("checkpoint_seconds", seconds, "[0, inf]")
    check_writable(path)
    return Checkpoints(lambda: save(path), seconds)


def checked(opened: Opened, call: Call, settings: Settings, device: torch.device, identify: bool) -> RankData:
    """Refuses what is too large, then reads every value. With `identify`, the data get a fingerprint."""
    sources, validation, hidden, schema, weights = opened
    rows, visible = sources[0].rows, as_units(sources[0], schema, device).width
    if validation and [source.width for source in validation] != [source.width for source in sources]:
        raise ValueError(f"validation has {validation[0].width} features, but X has {visible}; they must match.")
    if max(visible, hidden) > MOST_UNITS:
        raise ValueError(f"A layer can have at most {MOST_UNITS:,} units; got {visible:,} by {hidden:,}.")
    weights = check_weights(call.sample_weight, rows) if weights is None else weights
    batch_size = settings.batch_size_for(rows)
    needs = settings.memory(visible, hidden, batch_size)
    require_memory(device, needs)
    if batch_size > MOST_ROWS:
        raise ValueError(f"batch_size can be at most {MOST_ROWS:,}; got {batch_size:,}.")

    sources = [make_resident(source, device, reserved=sum(needs.values())) for source in sources]
    allow_nan = settings.takes_missing and not call.needs_whole_rows

    def scanned(source: Source, weights: np.ndarray | None, name: str, identify: bool = True) -> Scan:
        return Scan(
            as_units(source, schema, device), device, weights, name, settings.unit_interval, identify, allow_nan
        )

    scans = [scanned(source, weights, name, identify) for source, name in zip(sources, "Xy", strict=False)]
    held_scans = [scanned(source, None, "validation") for source in validation]
    fingerprint = [value for scan in scans + held_scans for value in scan.fingerprint]
    return RankData(sources, scans, validation, weights, fingerprint, hidden, schema)
