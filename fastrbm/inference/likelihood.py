"""The free energy of rows, in their own type."""

from torch import Tensor

from fastrbm.inference.products import hidden_sums
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI


def free_energy(visible: Tensor, parameters: Parameters) -> Tensor:
    """For visible units of any kind, whose energy is linear in their states."""
    parameters = parameters.to(visible)
    return -(visible @ parameters.visible_bias) - BERNOULLI.log_normaliser(hidden_sums(visible, parameters)).sum(1)
