"""What sampling and annealing start from."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits


class StochasticModel(NamedTuple):
    """An RBM with binary hidden units, and what training has shown of where its mass lies."""

    parameters: Parameters
    precision: str
    base_bias: Tensor | None = None  # of independent units: visible ones with the data's means, then hidden ones
    chains: Tensor | None = None  # the hidden states of trained persistent chains
    units: StochasticUnits = BERNOULLI  # the visible ones

    @property
    def is_binary(self) -> bool:
        return self.units == BERNOULLI

    def base_with(self, means: Tensor) -> Tensor:
        """A `base_bias` with about these means of the visible and then the hidden units."""
        visible, hidden = means.split(list(self.parameters.weight.shape), -1)
        return torch.cat([self.units.base_with(visible), BERNOULLI.base_with(hidden)], -1)
