"""Updates of the Bernoulli RBM from weighted persistent chains."""

import math

import torch
from torch import Tensor

from fastrbm_kernels.reference.random import PhiloxStream, StreamType
from fastrbm_kernels.reference.ranks import join
from fastrbm_kernels.state import AllReduce, UpdateRule, WeightedState


def apply_statistics(
    data: tuple[Tensor, Tensor],
    chains: tuple[Tensor, Tensor],
    s: WeightedState,
    rule: UpdateRule,
    rate: float,
    beta: float,
    all_reduce: AllReduce | None = None,
) -> bool:
    """One update from the (visible, hidden) values of a batch and of the chains; False if the batch is not finite."""
    (x, mu), (v, h) = data, chains
    x_total, mu_total, v_total, h_total = totals = [x.sum(0), mu.sum(0), v.sum(0), h.sum(0)]
    products = [] if all_reduce is None else [x.T @ mu, v.T @ h]
    rows, chain_count = join([*products, *totals], [len(x), len(v)], all_reduce)
    if not math.isfinite(mu_total[0]):
        return False

    # On one process the products accumulate in place: at small batches, passes over W are the whole cost.
    if products:
        s.weight_average.mul_(1 - beta).add_(products[1], alpha=beta / chain_count)
        change = products[0].mul_(rate / rows).sub_(s.weight_average, alpha=rate)
    else:
        s.weight_average.addmm_(v.T, h, beta=1 - beta, alpha=beta / chain_count)
        change = torch.addmm(s.weight_average, x.T, mu, beta=-rate, alpha=rate / rows)
    hidden_mean = mu_total.div_(rows)
    visible_move = x_total.div_(rows).sub_(s.visible_average.lerp_(v_total.div_(chain_count), beta)).mul_(rate)
    hidden_move = hidden_mean.sub(s.hidden_average.lerp_(h_total.div_(chain_count), beta)).mul_(rate)

    if rule.centered:
        change.addmm_(torch.stack([s.data_mean, visible_move]).T, torch.stack([hidden_move, hidden_mean]), alpha=-1)
    if rule.l2:
        change.sub_(s.weight, alpha=rate * rule.l2)
    if rule.l1:
        change = torch.nn.functional.softshrink(change.add_(s.weight), rate * rule.l1).sub_(s.weight)
    s.weight.add_(change)
    if rule.centered:  # with the change actually made: the one before the prior has the wrong fixed point
        visible_move.addmv_(change, hidden_mean, alpha=-1)
        hidden_move.addmv_(change.T, s.data_mean, alpha=-1)
    s.visible_bias.add_(visible_move)
    s.hidden_bias.add_(hidden_move)
    return True


def weighted_updates(
    data: Tensor,
    order: Tensor,
    rates: Tensor,
    betas: Tensor,
    state: WeightedState,
    rule: UpdateRule,
    first_chain: int = 0,
    all_reduce: AllReduce | None = None,
    stream_type: StreamType = PhiloxStream,
) -> Tensor:
    """Makes one update for each entry of `rates`, on near-equal slices of `order`. Returns which were applied."""
    weight, visible_bias, hidden_bias = state[:3]
    stream, h, applied = stream_type(state.rng, first_chain), state.chains.to(weight.dtype), []
    for rows, rate, beta in zip(order.tensor_split(len(rates)), rates.tolist(), betas.tolist(), strict=True):
        x = data.index_select(0, rows).to(weight.dtype)
        mu = torch.addmm(hidden_bias, x, weight).sigmoid_()
        for _ in range(rule.sweeps):
            v = stream.sample(torch.addmm(visible_bias, h, weight.T).sigmoid_())
            probabilities = torch.addmm(hidden_bias, v, weight).sigmoid_()
            h = stream.sample(probabilities.clone())
        chains = (v, h if rule.sampled_hidden else probabilities)
        applied.append(apply_statistics((x, mu), chains, state, rule, rate, beta, all_reduce))
    state.chains.copy_(h)
    stream.close()
    return torch.tensor(applied, device=weight.device)
