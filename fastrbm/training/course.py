"""Where a run stands. With the model's tensors, this is all that a resumed run needs."""

from dataclasses import dataclass, field

import numpy as np

# Separate random streams under one seed.
START, SHUFFLE, PROBE, HOLD_OUT, EXCHANGE, SAMPLE, ANNEAL = range(7)


@dataclass
class Course:
    seed: int
    batch_size: int
    epochs: int
    may_stop_early: bool = False
    open_ended: bool = False  # partial_fit: nobody knows how much is still to come
    fingerprint: list[float] = field(default_factory=list)

    epoch: int = 0
    step: int = 0  # within the epoch
    steps_done: int = 0
    steps_per_epoch: int = 1
    first_step: int = 0  # of the latest fit or partial_fit
    log_sums: list[float] = field(default_factory=list)  # over this epoch so far
    history: dict[str, list[float]] = field(default_factory=dict)

    held_fraction: float = 0.0
    holding: bool = False  # whether that fraction is still out of the training
    held_rows_return: bool = False
    next_check: int = 0  # in steps
    best: dict[str, float] = field(default_factory=dict)  # its epoch, fraction and validation score
    worse_checks: int = 0
    # After overfitting, the schedules run from this fraction at this epoch to their end.
    hurry_epoch: int = 0
    hurry_fraction: float = 0.0

    @property
    def finished(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def last_step(self) -> int:
        return self.steps_done + (self.epochs - self.epoch) * self.steps_per_epoch - self.step

    def add_open_ended_epoch(self) -> None:
        """What partial_fit trains. It ends any fit that was under way."""
        self.open_ended = True
        self.epochs = self.epoch + 1
        self.held_fraction = 0.0
        self.holding = False
        self.step = 0
        self.log_sums = []
        self.first_step = self.steps_done

    def fractions(self, epoch: int, step: int, steps: int) -> np.ndarray:
        """How much of the training is done at the start of each of these steps."""
        if self.open_ended:
            return np.zeros(steps)
        position = epoch - self.hurry_epoch + np.arange(step, step + steps) / self.steps_per_epoch
        return self.hurry_fraction + (1 - self.hurry_fraction) * position / (self.epochs - self.hurry_epoch)

    def record(self, values: dict[str, float]) -> None:
        """Adds an epoch. A figure that was not measured in it repeats its latest value."""
        for name in {**self.history, **values}:
            series = self.history.setdefault(name, [np.nan] * self.epoch)
            series.append(values[name] if name in values else series[-1])
        self.epoch, self.step, self.log_sums = self.epoch + 1, 0, []
