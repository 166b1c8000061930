"""Notices when a Bernoulli RBM's training collapses, and takes it back to its last good state at a lower rate.

The decision is made on the device, so that it costs no wait.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastrbm.inference.likelihood import pseudo_likelihood
from fastrbm.runtime.ranks import Ranks
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI

# A collapse loses this share of what had been gained over independent columns, and this share of their own score.
LOST_GAIN = 0.25
LOST_SCORE = 0.01
# The rate is multiplied by this after each.
SLOWDOWN = 0.4
FEWEST_ROWS = 16
MOST_ROWS = 256


def quick_scores(rows: Tensor, parameters: Parameters) -> Tensor:
    return pseudo_likelihood(BERNOULLI.encode(rows[:MOST_ROWS]), parameters, most_units=8)


def independent_columns(base_bias: Tensor) -> Parameters:
    return Parameters(base_bias.new_zeros(len(base_bias), 1), base_bias, base_bias.new_zeros(1))


def checks_between(first: int, last: int) -> set[int]:
    """The numbers of updates after `first` at which a check is due: each 16th, and later eight in each doubling."""
    sixteenths = range(first - first % 16 + 16, last + 1, 16)
    return {step for step in sixteenths if step % (1 << step.bit_length() - 4) == 0}


class Guard(NamedTuple):
    best: Parameters  # by their score on training rows
    collapses: Tensor  # how many there have been

    @classmethod
    def starting_at(cls, parameters: Parameters, collapses: Tensor | None = None) -> Self:
        count = parameters.weight.new_zeros(()) if collapses is None else collapses
        return cls(Parameters._make(tensor.clone() for tensor in parameters), count)

    @property
    def rate_factor(self) -> Tensor:
        return torch.pow(SLOWDOWN, self.collapses)

    def check(
        self, models: Sequence[Parameters], rows: Tensor, base_bias: Tensor, has_prior: bool, ranks: Ranks
    ) -> None:
        """Judges the first of `models`. After a collapse, all of them become the best parameters."""
        if len(rows) < FEWEST_ROWS:
            return
        # The best are scored again, because a stream's rows change.
        latest, best = quick_scores(rows, models[0]), quick_scores(rows, self.best)
        floor = quick_scores(rows, independent_columns(base_bias))
        losses = best - latest
        may_lose = 1.0 if has_prior else LOST_GAIN  # a prior may rightly cost all of the gain
        allowed = may_lose * (best - floor).mean().clamp(min=0) - LOST_SCORE * floor.mean()
        noise = 3 * losses.std() / len(losses) ** 0.5
        verdicts = torch.stack([losses.mean() > allowed.maximum(noise), losses.mean() > 0])
        collapsed, fell = ranks.max(verdicts.to(losses.dtype))
        for model in models:
            for tensor, good in zip(model, self.best, strict=True):
                tensor.lerp_(good, collapsed)
        for tensor, good in zip(models[0], self.best, strict=True):
            good.lerp_(tensor, 1 - fell)
        self.collapses.add_(collapsed)
