"""The free energy and the pseudo-likelihood of rows. Both work in the rows' type."""

import torch
from torch import Tensor

from fastrbm.data.sources import CHUNK_VALUES
from fastrbm.inference.products import hidden_sums
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits


def free_energy(
    visible: Tensor,
    parameters: Parameters,
    visible_units: StochasticUnits = BERNOULLI,
    hidden_units: StochasticUnits = BERNOULLI,
) -> Tensor:
    parameters = parameters.to(visible)
    hidden_terms = hidden_units.log_normaliser(hidden_sums(visible, parameters)).sum(1)
    return visible_units.energy(visible, parameters.visible_bias) - hidden_terms


def _whole_sums(bits: Tensor, numbers: Tensor) -> Tensor:
    """bits @ numbers, for numbers under 2 ** 16. A byte at a time, fp32 adds them exactly in all but huge layers."""
    dtype = torch.float32 if len(numbers) <= 2**16 else torch.float64
    high, low = (torch.stack([numbers >> 8, numbers & 255]).to(dtype) @ bits.view(torch.uint8).to(dtype).T).long()
    return high * 256 + low


def pseudo_likelihood(visible: Tensor, parameters: Parameters, most_units: int) -> Tensor:
    """Each row's sum of log P(one binary unit | the rest).

    With more than `most_units` units it is estimated from evenly spaced ones. A hash of the row picks the first, so
    that its score depends on nothing else.
    """
    parameters = parameters.to(visible)
    weight, log_normaliser = parameters.weight, BERNOULLI.log_normaliser
    width = len(weight)
    count = min(width, most_units)
    scatter = torch.arange(1, width + 1, device=weight.device).square() * 40503 % 65521
    first = _whole_sums(visible > 0.5, scatter)[:, None]
    units = (first + torch.arange(count, device=weight.device) * width // count) % width

    # The log-odds of each row with one unit flipped, against the row as it is.
    sums = hidden_sums(visible, parameters)
    flips = 1 - 2 * visible.gather(1, units)
    log_odds = flips * parameters.visible_bias[units] - log_normaliser(sums).sum(1, keepdim=True)
    at_once = max(CHUNK_VALUES[weight.device.type] // sums.numel(), 1)
    for part, signs, odds in zip(*(tensor.split(at_once, 1) for tensor in (units, flips, log_odds)), strict=True):
        odds += log_normaliser(weight[part].mul_(signs[:, :, None]).add_(sums[:, None, :])).sum(2)
    return -log_normaliser(log_odds).mean(1) * width
