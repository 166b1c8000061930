"""Updates of the Bernoulli RBM from weighted persistent chains."""

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from fastrbm_kernels.mixed import LEAST_PRECISION, MOST_PRECISION
from fastrbm_kernels.reference.batches import batches
from fastrbm_kernels.reference.random import PhiloxStream, StreamType
from fastrbm_kernels.reference.ranks import join
from fastrbm_kernels.state import FILLING_GRID, FILLING_SWEEPS, AllReduce, Parameters, UpdateRule, WeightedState
from fastrbm_kernels.units import BERNOULLI, Sampler, StochasticUnits

# The (visible, hidden) values of a batch or of the chains.
Layers = tuple[Tensor, Tensor]


def apply_statistics(
    data: Layers,
    chains: Layers,
    s: WeightedState,
    rule: UpdateRule,
    rate: float,
    beta: float,
    all_reduce: AllReduce | None = None,
    units: StochasticUnits = BERNOULLI,
) -> bool:
    """One update. False, with nothing changed, if the batch is not finite."""
    positive = [data[0].T @ data[1], data[0].sum(0), data[1].sum(0)]
    negative = [chains[0].T @ chains[1], chains[0].sum(0), chains[1].sum(0)]
    rows, chain_count = join([*positive, *negative], [len(data[0]), len(chains[0])], all_reduce)
    if not (positive[1].sum() + positive[2].sum()).isfinite():
        return False

    averages = (s.weight_average, s.visible_average, s.hidden_average)
    for average, total in zip(averages, negative, strict=True):
        average.lerp_(total.div_(chain_count), beta)
    hidden_mean = positive[2] / rows
    weight_gradient, visible_gradient, hidden_gradient = (
        total.div_(rows).sub_(average) for total, average in zip(positive, averages, strict=True)
    )
    if rule.centered:
        weight_gradient.addr_(s.data_mean, hidden_gradient, alpha=-1).addr_(visible_gradient, hidden_mean, alpha=-1)
    if rule.l2:
        weight_gradient.sub_(s.weight, alpha=rule.l2)
    change = weight_gradient.mul_(rate)
    if rule.l1:
        change = softshrink(change.add_(s.weight), rate * rule.l1).sub_(s.weight)
    change[units.squares] = 0

    s.weight.add_(change)
    s.visible_bias.add_(visible_gradient, alpha=rate)
    s.visible_bias[units.squares].clamp_(LEAST_PRECISION, MOST_PRECISION)
    s.hidden_bias.add_(hidden_gradient, alpha=rate)
    if rule.centered:  # by the change actually made: the one before the prior has the wrong fixed point
        s.visible_bias.sub_(change @ hidden_mean)
        s.hidden_bias.sub_(s.data_mean @ change)
    return True


def filling_start(data_mean: Tensor) -> Tensor:
    return (data_mean / FILLING_GRID).round_().mul_(FILLING_GRID)


def _filled(x: Tensor, start: Tensor, parameters: Parameters, units: StochasticUnits, stream: Sampler) -> Tensor:
    """A missing cell is one more latent variable, which is drawn with the rest of its row held."""
    missing = x.isnan()
    x = torch.where(missing, start, x)
    for _ in range(FILLING_SWEEPS):
        h = BERNOULLI.draw(parameters.hidden_sums(x), stream)
        x = torch.where(missing, units.draw(parameters.visible_sums(h), stream), x)
    return x


def weighted_updates(
    data: Tensor,
    order: Tensor,
    rates: Tensor,
    betas: Tensor,
    state: WeightedState,
    rule: UpdateRule,
    first_chain: int = 0,
    all_reduce: AllReduce | None = None,
    *,
    units: StochasticUnits = BERNOULLI,
    fills: bool = False,
    stream_type: StreamType = PhiloxStream,
) -> Tensor:
    """Makes one update for each entry of `rates`, on near-equal slices of `order`. Returns which were applied.

    `data` has one number for each column. If it `fills`, NaN is a missing cell, and else it spoils its batch.
    """
    weight, parameters = state.weight, Parameters._make(state[:3])
    stream = stream_type(state.rng, first_chain)
    h = state.chains.to(weight.dtype)
    applied = []
    for x, rate, beta in zip(
        batches(data, order, len(rates), weight.dtype), rates.tolist(), betas.tolist(), strict=True
    ):
        for _ in range(rule.sweeps):
            v = units.draw(parameters.visible_sums(h), stream)
            probabilities = BERNOULLI.mean(parameters.hidden_sums(v))
            h = stream.sample(probabilities.clone())
        x = units.expand(x)
        if fills:
            x = _filled(x, filling_start(state.data_mean), parameters, units, stream)
        mu = BERNOULLI.mean(parameters.hidden_sums(x))
        chains = (v, h if rule.sampled_hidden else probabilities)
        applied.append(apply_statistics((x, mu), chains, state, rule, rate, beta, all_reduce, units))
    state.chains.copy_(h)
    stream.close()
    return torch.tensor(applied, device=weight.device)
