"""Notices when training by persistent chains collapses, and takes it back to its last good state at a lower rate.

The decision is made on the device, so that it costs no wait.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastrbm.inference.model import StochasticModel
from fastrbm.inference.pseudo_likelihood import alternatives_of, pseudo_likelihood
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


def sampled_scores(rows: Tensor, model: StochasticModel, flips: int, has_missing: bool) -> Tensor:
    """Each row's pseudo-likelihood, for about the work of flipping so many of its binary units."""
    states = torch.where(rows.isnan(), rows, BERNOULLI.encode(rows)) if has_missing else BERNOULLI.encode(rows)
    columns = max(flips // max(alternatives_of(model.units) // 4, 1), 1)
    return pseudo_likelihood(states if model.is_binary else rows, model, columns, has_missing)


class Judge(NamedTuple):
    """Scores parameters on a few training rows."""

    rows: Tensor
    model: StochasticModel
    has_missing: bool

    def scores(self, parameters: Parameters) -> Tensor:
        return sampled_scores(self.rows[:MOST_ROWS], self.model._replace(parameters=parameters), 8, self.has_missing)

    def scores_of_independent_columns(self) -> Tensor:
        assert self.model.base_bias is not None
        bias = self.model.base_bias[: self.rows.shape[1]]
        return self.scores(Parameters(bias.new_zeros(len(bias), 1), bias, bias.new_zeros(1)))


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

    def check(self, models: Sequence[Parameters], judge: Judge, has_prior: bool, ranks: Ranks) -> None:
        """Judges the first of `models`. After a collapse, all of them become the best parameters."""
        if len(judge.rows) < FEWEST_ROWS:
            return
        # The best are scored again, because a stream's rows change.
        latest, best = judge.scores(models[0]), judge.scores(self.best)
        floor = judge.scores_of_independent_columns()
        losses = best - latest
        may_lose = 1.0 if has_prior else LOST_GAIN  # a prior may rightly cost all of the gain
        allowed = may_lose * (best - floor).mean().clamp(min=0) + LOST_SCORE * floor.mean().abs()
        noise = 3 * losses.std() / len(losses) ** 0.5
        verdicts = torch.stack([losses.mean() > allowed.maximum(noise), losses.mean() > 0])
        collapsed, fell = ranks.max(verdicts.to(losses.dtype))
        for model in models:
            for tensor, good in zip(model, self.best, strict=True):
                tensor.lerp_(good, collapsed)
        for tensor, good in zip(models[0], self.best, strict=True):
            good.lerp_(tensor, 1 - fell)
        self.collapses.add_(collapsed)
