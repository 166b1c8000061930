"""What a model file holds, apart from how any format names it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastrbm.learners.learner import Learner
from fastrbm.training.progress import Progress

_MOST_SCHEDULE_POINTS = 2**22


@dataclass
class SavedModel:
    kind: str  # the estimator's class
    settings: dict[str, Any]  # plain values, schedule functions, SavedModels, and lists of those
    preprocessing: dict[str, Any] | None = None
    features: int | None = None  # None unless it is fitted
    feature_names: list[str] = field(default_factory=list)
    learner: Learner | None = None
    progress: Progress | None = None
    layers: list["SavedModel"] = field(default_factory=list)  # of a stack, in place of a learner


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A schedule function as it comes back from a file: its value at each fraction that the run can still reach."""

    fractions: np.ndarray
    values: np.ndarray

    def __call__(self, fraction: float) -> float:
        return float(np.interp(fraction, self.fractions, self.values))


def schedule_points(progress: Progress | None) -> np.ndarray:
    """A function cannot be stored without pickling it, so it is tabulated at the steps that are left."""
    points = [np.arange(4096) / 4096]
    if progress is not None and progress.last_step - progress.steps_done <= _MOST_SCHEDULE_POINTS:
        epochs = range(progress.epoch, progress.epochs)
        points += [progress.fractions(epoch, step=0, steps=progress.steps_per_epoch) for epoch in epochs]
    return np.unique(np.concatenate(points))
