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
    average_needed: bool = True,
) -> bool:
    """One update from the (visible, hidden) values of a batch and of the chains; False if the batch is not finite."""
    (x, mu), (v, h) = data, chains
    x_total, mu_total, v_total, h_total = totals = [x.sum(0), mu.sum(0), v.sum(0), h.sum(0)]
    products = [] if all_reduce is None else [x.T @ mu, v.T @ h]
    rows, chain_count = join([*products, *totals], [len(x), len(v)], all_reduce)
    if not math.isfinite(mu_total[0]):
        return False

    hidden_mean = mu_total.div_(rows)
    visible_move = x_total.div_(rows).sub_(s.visible_average.lerp_(v_total.div_(chain_count), beta)).mul_(rate)
    hidden_move = hidden_mean.sub(s.hidden_average.lerp_(h_total.div_(chain_count), beta)).mul_(rate)
    # The change of W starts as left.T @ right. At small batches, passes over W are the whole cost.
    factored = beta == 1 and not (rule.l1 or rule.l2 or products)
    left = [x, v] * factored + [s.data_mean[None], visible_move[None]] * rule.centered
    right = [mu * (rate / rows), h * (-rate / chain_count)] * factored
    right += [-hidden_move[None], -hidden_mean[None]] * rule.centered
    if products:
        s.weight_average.mul_(1 - beta).add_(products[1], alpha=beta / chain_count)
    elif average_needed or not factored:
        s.weight_average.addmm_(v.T, h, beta=1 - beta, alpha=beta / chain_count)

    if factored:
        visible, hidden = torch.cat(left), torch.cat(right)
        s.weight.addmm_(visible.T, hidden)
        across, down = hidden @ hidden_mean @ visible, visible @ s.data_mean @ hidden
    else:
        change = products[0] if products else x.T @ mu
        change.sub_(s.weight_average, alpha=rows)
        change.addmm_(torch.cat([x[:0], *left]).T, torch.cat([mu[:0], *right]), beta=rate / rows)
        if rule.l2:
            change.sub_(s.weight, alpha=rate * rule.l2)
        if rule.l1:
            change = torch.nn.functional.softshrink(change.add_(s.weight), rate * rule.l1).sub_(s.weight)
        s.weight.add_(change)
        across, down = change @ hidden_mean, s.data_mean @ change
    # Centring corrects for the change actually made: the one before the prior has the wrong fixed point.
    s.visible_bias.add_(visible_move.sub_(across, alpha=int(rule.centered)))
    s.hidden_bias.add_(hidden_move.sub_(down, alpha=int(rule.centered)))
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
    shares = betas.tolist()
    for rows, rate, beta, next_beta in zip(
        order.tensor_split(len(rates)), rates.tolist(), shares, [*shares[1:], 0], strict=True
    ):
        x = data.index_select(0, rows).to(weight.dtype)
        mu = torch.addmm(hidden_bias, x, weight).sigmoid_()
        for left in reversed(range(rule.sweeps)):
            v = stream.sample(torch.addmm(visible_bias, h, weight.T).sigmoid_())
            probabilities = torch.addmm(hidden_bias, v, weight).sigmoid_()
            h = stream.sample(probabilities if left else probabilities.clone())
        chains = (v, h if rule.sampled_hidden else probabilities)
        applied.append(apply_statistics((x, mu), chains, state, rule, rate, beta, all_reduce, next_beta != 1))
    state.chains.copy_(h)
    stream.close()
    return torch.tensor(applied, device=weight.device)
