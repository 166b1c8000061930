"""The kinds of unit. A unit's `sums` are its weighted inputs plus its bias.

The reference, the learners and inference take every formula from here. Only the routes' epilogues repeat one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, softplus


class Sampler(Protocol):
    def sample(self, probabilities: Tensor) -> Tensor:
        """States of 0 and 1. `probabilities` may be overwritten."""

    def invert(self, quantiles: Callable[[Tensor], Tensor], chains: int, columns: int) -> Tensor:
        """The states that `quantiles` makes of a uniform for each chain and column."""


class Units(ABC):
    in_unit_interval = False  # whether their values must lie in [0, 1]

    @abstractmethod
    def mean(self, sums: Tensor) -> Tensor:
        """The activations. `sums` may be overwritten."""

    @abstractmethod
    def idle(self, sums: Tensor) -> Tensor:
        """For each unit, whether it says next to nothing about these rows. `sums` may be overwritten."""


class StochasticUnits(Units):
    """Units with a distribution: P(state | sums) = exp(state . sums - log_normaliser(sums))."""

    @property
    def state_type(self) -> torch.dtype:
        """The narrowest that holds their states."""
        return torch.bool

    @property
    def squares(self) -> slice:
        """The units that have no weights, since they hold a Gaussian column's precision."""
        return slice(0, 0)

    def expand(self, columns: Tensor) -> Tensor:
        """The units' states, for rows with one number for each column. A missing column is NaN in all of its units."""
        return columns

    def contract(self, means: Tensor) -> Tensor:
        """The columns that these states, or the likeliest with these means, stand for."""
        return means

    def centred(self, weight: Tensor) -> Tensor:
        """The weights in the form that training keeps."""
        return weight

    @abstractmethod
    def draw(self, sums: Tensor, sampler: Sampler) -> Tensor:
        """States. `sums` may be overwritten."""

    @abstractmethod
    def log_normaliser(self, sums: Tensor) -> Tensor:
        """For each unit."""

    @abstractmethod
    def bias_for(self, mean: Tensor, rows: Tensor | float) -> Tensor:
        """The bias of independent units that had this mean over so many rows."""

    @abstractmethod
    def base_with(self, means: Tensor) -> Tensor:
        """The bias of independent units with about these means, none of which is certain."""

    @abstractmethod
    def variance(self, means: Tensor) -> Tensor:
        """Of independent units with these means."""

    @abstractmethod
    def encode(self, rows: Tensor) -> Tensor:
        """States for rows of means, with no random draw."""


@dataclass(frozen=True)
class Rectified(Units):
    """F(s) = r(s) s, where r is one slope from 0 up and another below. Equal slopes make linear units."""

    positive_slope: float
    negative_slope: float

    def slope(self, sums: Tensor) -> Tensor:
        return torch.where(sums >= 0, sums.new_tensor(self.positive_slope), sums.new_tensor(self.negative_slope))

    def mean(self, sums: Tensor) -> Tensor:
        """This leaves `sums` as they are."""
        return leaky_relu(sums, self.negative_slope) if self.positive_slope == 1 else self.slope(sums) * sums

    def idle(self, sums: Tensor) -> Tensor:
        """Dead: on the negative side for every row."""
        return sums.amax(0) < 0


@dataclass(frozen=True)
class Bernoulli(StochasticUnits):
    """States of 0 and 1. A value between them is a probability."""

    in_unit_interval = True

    def mean(self, sums: Tensor) -> Tensor:
        return sums.sigmoid_()

    def idle(self, sums: Tensor) -> Tensor:
        """Saturated: on for every row, or off for every row."""
        low, high = torch.aminmax(self.mean(sums), dim=0)
        return (low > 0.99) | (high < 0.01)

    def draw(self, sums: Tensor, sampler: Sampler) -> Tensor:
        return sampler.sample(self.mean(sums))

    def log_normaliser(self, sums: Tensor) -> Tensor:
        return softplus(sums, threshold=40)  # past which it equals the sum in float64 too

    def bias_for(self, mean: Tensor, rows: Tensor | float) -> Tensor:
        """Half a row of each state keeps it finite."""
        return ((mean.clamp(0, 1) * rows + 0.5) / (rows + 1)).logit()

    def base_with(self, means: Tensor) -> Tensor:
        return means.logit(eps=0.01)

    def variance(self, means: Tensor) -> Tensor:
        return means * (1 - means)

    def encode(self, rows: Tensor) -> Tensor:
        """They are drawn by a fixed and evenly spread sequence."""
        down = torch.arange(rows.shape[0], device=rows.device) * 0.618034 % 1
        across = torch.arange(rows.shape[1], device=rows.device) * 0.754878 % 1
        return (down[:, None] + across).frac_().lt_(rows)


BERNOULLI = Bernoulli()
