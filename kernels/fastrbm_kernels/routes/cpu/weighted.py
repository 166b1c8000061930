"""The Bernoulli update in as few passes over W as it allows. At small batches they are the whole cost."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from fastrbm_kernels.reference import weighted as reference
from fastrbm_kernels.reference.ranks import join
from fastrbm_kernels.reference.weighted import Layers
from fastrbm_kernels.routes.cpu.stream import HostStream
from fastrbm_kernels.state import AllReduce, UpdateRule, WeightedState


class _Updates:
    """With beta = 1 no update reads the average of W's statistic, so it is put off until something does."""

    def __init__(self) -> None:
        self.unaveraged_chains: Layers | None = None

    def write_average(self, s: WeightedState) -> None:
        if self.unaveraged_chains is not None:
            v, h = self.unaveraged_chains
            s.weight_average.addmm_(v.T, h, beta=0, alpha=1 / len(v))
            self.unaveraged_chains = None

    def apply(
        self,
        data: Layers,
        chains: Layers,
        s: WeightedState,
        rule: UpdateRule,
        rate: float,
        beta: float,
        all_reduce: AllReduce | None,
    ) -> bool:
        """See reference.weighted.apply_statistics."""
        (x, mu), (v, h) = data, chains
        x_total, mu_total, v_total, h_total = totals = [x.sum(0), mu.sum(0), v.sum(0), h.sum(0)]
        joined_products = [] if all_reduce is None else [x.T @ mu, v.T @ h]
        rows, chain_count = join([*joined_products, *totals], [len(x), len(v)], all_reduce)
        if not math.isfinite(x_total.sum() + mu_total[0]):
            return False

        hidden_mean = mu_total.div_(rows)
        visible_move = x_total.div_(rows).sub_(s.visible_average.lerp_(v_total.div_(chain_count), beta)).mul_(rate)
        hidden_move = hidden_mean.sub(s.hidden_average.lerp_(h_total.div_(chain_count), beta)).mul_(rate)
        # Centring adds left.T @ right to the change of W.
        left = [s.data_mean[None], visible_move[None]] * rule.centered
        right = [-hidden_move[None], -hidden_mean[None]] * rule.centered

        if beta == 1 and not (rule.l1 or rule.l2 or joined_products):  # the whole change is one product
            self.unaveraged_chains = chains
            visible = torch.cat([x, v, *left])
            hidden = torch.cat([mu * (rate / rows), h * (-rate / chain_count), *right])
            s.weight.addmm_(visible.T, hidden)
            if rule.centered:
                visible_move -= hidden @ hidden_mean @ visible
                hidden_move -= visible @ s.data_mean @ hidden
        else:
            self.write_average(s)
            if joined_products:
                s.weight_average.mul_(1 - beta).add_(joined_products[1], alpha=beta / chain_count)
            else:
                s.weight_average.addmm_(v.T, h, beta=1 - beta, alpha=beta / chain_count)
            change = joined_products[0] if joined_products else x.T @ mu
            change.sub_(s.weight_average, alpha=rows)
            change.addmm_(torch.cat([x[:0], *left]).T, torch.cat([mu[:0], *right]), beta=rate / rows)
            if rule.l2:
                change.sub_(s.weight, alpha=rate * rule.l2)
            if rule.l1:
                change = softshrink(change.add_(s.weight), rate * rule.l1).sub_(s.weight)
            s.weight.add_(change)
            if rule.centered:
                visible_move -= change @ hidden_mean
                hidden_move -= s.data_mean @ change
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
) -> Tensor:
    updates = _Updates()
    applied = reference.weighted_updates(
        data, order, rates, betas, state, rule, first_chain, all_reduce, stream_type=HostStream, apply=updates.apply
    )
    updates.write_average(state)
    return applied
