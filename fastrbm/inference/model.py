"""What sampling and annealing start from."""

from typing import NamedTuple

from torch import Tensor

from fastrbm_kernels.state import Parameters


class BernoulliModel(NamedTuple):
    """A Bernoulli RBM, with what training has shown of where its mass lies."""

    parameters: Parameters
    precision: str
    base_bias: Tensor | None = None  # of independent units: visible ones with the data's means, then hidden ones
    chains: Tensor | None = None  # the hidden states of trained persistent chains
