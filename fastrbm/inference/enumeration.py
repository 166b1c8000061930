"""Sums over every state of a small layer of binary units."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm.inference.model import StochasticModel
from fastrbm.runtime.pacing import paced
from fastrbm_kernels.state import Parameters

# States are enumerated in blocks of this many values, and a GPU is waited for after this many blocks.
_BLOCK_VALUES = {"cpu": 2**17, "cuda": 2**25}
_BLOCKS_BETWEEN_WAITS = 16
# Beside mixed visible units no table saves the exponentials, so fewer hidden ones can be enumerated.
MOST_BESIDE_MIXED = 20


def bits_of(numbers: Tensor, count: int) -> Tensor:
    return numbers[:, None] >> torch.arange(count, device=numbers.device) & 1


def is_enumerable(model: StochasticModel, most_units: int) -> bool:
    visible, hidden = model.parameters.weight.shape
    return min(visible, hidden) <= most_units if model.is_binary else hidden <= min(most_units, MOST_BESIDE_MIXED)


def enumerates_hidden(model: StochasticModel) -> bool:
    visible, hidden = model.parameters.weight.shape
    return hidden < visible or not model.is_binary


def log_weights_of_states(model: StochasticModel) -> Iterator[Tensor]:
    """Minus the free energy of that layer's states 0, 1, 2, ..., in float64, a block at a time."""
    if model.is_binary:
        return enumerate_states(model.parameters.swapped() if enumerates_hidden(model) else model.parameters)
    return _enumerate_hidden(model)


def _enumerate_hidden(model: StochasticModel) -> Iterator[Tensor]:
    parameters = model.parameters.to(torch.float64)
    (visible, hidden), device = parameters.weight.shape, parameters.weight.device
    blocks = torch.arange(2**hidden, device=device).split(max(_BLOCK_VALUES[device.type] // visible, 1))
    for numbers in paced(blocks, device, every=_BLOCKS_BETWEEN_WAITS):
        states = bits_of(numbers, hidden).double()
        yield model.units.log_normaliser(parameters.visible_sums(states)).sum(1) + states @ parameters.hidden_bias


def enumerate_states(parameters: Parameters) -> Iterator[Tensor]:
    """`log_weights_of_states`, for the visible layer of a Bernoulli RBM.

    A state's sums split as a + b over its high and low bits, and log(1 + e^(a+b)) = a + log(e^-a + e^b). Both
    exponentials come from tables, and one logarithm serves a product of several units.
    """
    weight, visible_bias, hidden_bias = parameters.to(torch.float64)
    visible, hidden = weight.shape
    device = weight.device
    low = min(visible, max(int(math.log2(_BLOCK_VALUES[device.type] / hidden)), 0))
    low_bits = bits_of(torch.arange(2**low, device=device), low).double()
    low_terms = low_bits @ visible_bias[:low]
    b = weight[:low].T @ low_bits.T
    group = min(int(700 / (1 + float((weight.abs().sum(0) + hidden_bias.abs()).max()))), 16, hidden)
    padding = -hidden % max(group, 1)
    exp_b = pad(b.exp(), (0, 0, 0, padding))
    for numbers in paced(torch.arange(2 ** (visible - low), device=device).split(256), device):
        high_bits = bits_of(numbers, visible - low).double()
        a = torch.addmm(hidden_bias, high_bits, weight[low:])
        high_terms = high_bits @ visible_bias[low:] + a.sum(1)
        exp_minus_a = pad(a, (0, padding)).neg().exp()
        for index in paced(range(len(numbers)), device, every=_BLOCKS_BETWEEN_WAITS):
            if group:
                logs = (exp_b + exp_minus_a[index, :, None]).view(group, -1, 2**low).prod(0).log_()
            else:  # weights so large that an exponential would overflow
                logs = torch.logaddexp(b, -a[index, :, None])
            yield logs.sum(0).add_(low_terms).add_(high_terms[index])
