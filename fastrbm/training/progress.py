"""A run's timeline, with what it has measured. With the learner, this is all that a resumed run needs."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastrbm.data.timeline import Timeline
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import is_auto
from fastrbm.learners.learner import Settings
from fastrbm.runtime.seeds import seed_from


class RowScores(NamedTuple):
    validation: Tensor
    training: Tensor


class Best(NamedTuple):
    """The model at its best validation score so far."""

    epoch: int
    fraction: float  # of the training
    score: float
    model_tensors: list[Tensor]
    row_scores: RowScores


class Milestone(NamedTuple):
    """An earlier check, to measure progress from."""

    epoch: int
    row_scores: RowScores


@dataclass
class Progress(Timeline):
    fingerprint: list[float] = field(default_factory=list)  # of the data
    log_sums: list[float] = field(default_factory=list)  # over this epoch so far
    history: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)  # of the last finished fit

    may_stop_early: bool = False
    held_rows_return: bool = False
    next_check: int = 0  # in steps
    worse_checks: int = 0  # in a row
    best: Best | None = None
    milestone: Milestone | None = None

    def add_open_ended_epoch(self, batch_size: int) -> None:
        """What partial_fit trains. It ends any fit that was under way."""
        self.open_ended = True
        self.batch_size = batch_size
        self.epochs = self.epoch + 1
        self.step = 0
        self.first_step = self.steps_done
        self.log_sums = []
        self.held_fraction = 0.0
        self.holding_out = False
        self.automatic_l2 = 0.0
        self.best = self.milestone = None

    def end_epoch(self, figures: dict[str, float]) -> None:
        """A figure that was not measured in it repeats its latest value."""
        for name in {**self.history, **figures}:
            series = self.history.setdefault(name, [np.nan] * self.epoch)
            series.append(figures[name] if name in figures else series[-1])
        self.epoch += 1
        self.step = 0
        self.log_sums = []


def planned(settings: Settings, data: TrainingSet, random_state: Any, stream: bool) -> Progress:
    """A run that has not started. All ranks take the first one's seed."""
    batch_size = settings.batch_size_for(data.rows, stream)
    automatic = is_auto(settings.n_iter)
    epochs = settings.auto_epochs(data, math.ceil(data.rows / batch_size)) if automatic else int(settings.n_iter)
    seed = data.ranks.gather(seed_from(random_state))[0]
    progress = Progress(seed, batch_size, epochs, may_stop_early=automatic, fingerprint=data.fingerprint)
    if not stream and not data.validation:
        if not is_auto(settings.validation_fraction):
            progress.held_fraction = float(settings.validation_fraction)
        elif automatic:
            progress.held_fraction = settings.auto_held_fraction(data, epochs)
            progress.held_rows_return = progress.held_fraction > 0
    progress.holding_out = progress.held_fraction > 0
    return progress
