"""A run's plan of epochs and steps, and where in it the run stands."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Timeline:
    seed: int
    batch_size: int
    epochs: int
    open_ended: bool = False  # partial_fit: nobody knows how much is still to come
    held_fraction: float = 0.0
    holding_out: bool = False  # whether that fraction of the rows is still out of the training

    epoch: int = 0
    step: int = 0  # within the epoch
    steps_done: int = 0
    steps_per_epoch: int = 1
    first_step: int = 0  # of the latest fit or partial_fit

    # After overfitting, the schedules run from this fraction at this epoch to their end.
    restart_epoch: int = 0
    restart_fraction: float = 0.0
    automatic_l2: float = 0.0  # the prior that training has chosen for itself

    @property
    def finished(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def last_step(self) -> int:
        return self.steps_done + (self.epochs - self.epoch) * self.steps_per_epoch - self.step

    def fractions(self, epoch: int, step: int, steps: int) -> np.ndarray:
        """How much of the training is done at the start of each of these steps."""
        if self.open_ended:
            return np.zeros(steps)
        position = epoch - self.restart_epoch + np.arange(step, step + steps) / self.steps_per_epoch
        return self.restart_fraction + (1 - self.restart_fraction) * position / (self.epochs - self.restart_epoch)
