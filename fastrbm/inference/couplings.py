"""Couplings between columns, from summing out the hidden units to second order."""

import numpy as np
import torch

from fastrbm.data.sources import CHUNK_VALUES
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.products import hidden_sums
from fastrbm.inference.sampling import starting_points
from fastrbm.runtime.devices import CPU, require_memory
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.units import BERNOULLI

_STATES = 1024


@full_precision()
def pair_strengths(
    model: StochasticModel, column_of_unit: list[int], counted: list[bool], corrected: bool
) -> np.ndarray:
    """Two units' coupling is the sum of their weights' products, each times its hidden unit's mean variance."""
    weight, columns = model.parameters.weight, max(column_of_unit) + 1
    require_memory(CPU, {f"the number of columns ({columns:,})": 32 * columns**2})
    states = starting_points(model, _STATES, seed=0).to(weight.dtype)
    variances = BERNOULLI.variance(BERNOULLI.mean(hidden_sums(states, model.parameters))).mean(0)
    scaled = (model.units.centred(weight) * variances.sqrt())[torch.tensor(counted, device=weight.device)].cpu()
    owners = torch.tensor(column_of_unit, device=CPU)[torch.tensor(counted, device=CPU)]
    squares, at_once = scaled.new_zeros(columns, columns), max(CHUNK_VALUES["cpu"] // len(scaled), 16)
    for part, part_owners in zip(scaled.split(at_once), owners.split(at_once), strict=True):
        by_column = scaled.new_zeros(columns, len(part)).index_add_(0, owners, (scaled @ part.T).square_())
        squares.index_add_(0, part_owners, by_column.T)
    strengths = ((squares + squares.T) / 2).sqrt_().fill_diagonal_(0).double().numpy()
    if corrected and strengths.any():
        totals = strengths.sum(1)
        strengths -= np.outer(totals, totals) / totals.sum() * columns / (columns - 1)
        np.fill_diagonal(strengths, 0)
    return strengths
