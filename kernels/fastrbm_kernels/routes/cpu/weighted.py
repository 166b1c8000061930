"""Plain PCD's update as one product into W. At small batches, passes over W are the whole cost."""

import math

import torch
from torch import Tensor

from fastrbm_kernels.reference import weighted as reference
from fastrbm_kernels.reference.weighted import Layers
from fastrbm_kernels.routes.cpu.stream import HostStream
from fastrbm_kernels.state import AllReduce, UpdateRule, WeightedState


class _FactoredUpdates:
    """With beta = 1 no update reads the average of W's statistic, so only the last one's is ever computed."""

    def __init__(self) -> None:
        self.last_chains: Layers | None = None

    def apply(
        self, data: Layers, chains: Layers, s: WeightedState, rule: UpdateRule, rate: float, beta: float, _: None
    ) -> bool:
        if beta != 1:
            self.write_average(s)
            return reference.apply_statistics(data, chains, s, rule, rate, beta)
        (x, mu), (v, h) = data, chains
        visible_mean, hidden_mean = x.sum(0).div_(len(x)), mu.sum(0).div_(len(x))
        if not math.isfinite(visible_mean.sum() + hidden_mean[0]):
            return False
        self.last_chains = chains
        visible_move = visible_mean.sub_(torch.div(v.sum(0), len(v), out=s.visible_average)).mul_(rate)
        hidden_move = hidden_mean.sub(torch.div(h.sum(0), len(v), out=s.hidden_average)).mul_(rate)

        left, right = [x, v], [mu * (rate / len(x)), h * (-rate / len(v))]
        if rule.centered:
            left += [s.data_mean[None], visible_move[None]]
            right += [-hidden_move[None], -hidden_mean[None]]
        visible, hidden = torch.cat(left), torch.cat(right)
        s.weight.addmm_(visible.T, hidden)
        if rule.centered:
            visible_move -= hidden @ hidden_mean @ visible
            hidden_move -= visible @ s.data_mean @ hidden
        s.visible_bias.add_(visible_move)
        s.hidden_bias.add_(hidden_move)
        return True

    def write_average(self, s: WeightedState) -> None:
        if self.last_chains is not None:
            v, h = self.last_chains
            s.weight_average.addmm_(v.T, h, beta=0, alpha=1 / len(v))
            self.last_chains = None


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
    updates = _FactoredUpdates()
    apply = reference.apply_statistics if rule.l1 or rule.l2 or all_reduce else updates.apply
    applied = reference.weighted_updates(
        data, order, rates, betas, state, rule, first_chain, all_reduce, stream_type=HostStream, apply=apply
    )
    updates.write_average(state)
    return applied
