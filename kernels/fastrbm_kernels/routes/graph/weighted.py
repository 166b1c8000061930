"""The updates of reference/weighted.py, with every decision taken on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.mixed import LEAST_PRECISION, MOST_PRECISION, Mixed
from fastrbm_kernels.reference.ranks import add_up
from fastrbm_kernels.reference.weighted import filling_start
from fastrbm_kernels.routes.graph.batches import stretches
from fastrbm_kernels.routes.graph.noise import draw, draw_visible, every_other_draw, threshold_bias
from fastrbm_kernels.routes.graph.operands import (
    blank_operand,
    operand_type,
    padded,
    product,
    scalars,
    stage,
    write_back,
)
from fastrbm_kernels.routes.graph.tools import Tools
from fastrbm_kernels.state import FILLING_SWEEPS, AllReduce, UpdateRule, WeightedState


class _Setup(NamedTuple):
    """What the updates of a stretch share. Numbers are tensors, and the state's vectors are padded."""

    state: WeightedState
    operand: Tensor
    units: Mixed | None
    centered: bool
    sampled_hidden: bool
    all_reduce: AllReduce | None
    rows: Tensor
    chains: Tensor
    l1: Tensor | None
    l2: Tensor | None


def _statistic(visible: Tensor, hidden: Tensor, setup: _Setup) -> Tensor:
    """Finite, so that a refused update's rate of 0 really changes nothing."""
    total = product(visible.T, hidden)
    add_up([total], setup.all_reduce)
    return total.nan_to_num_(0, 0, 0)[: setup.state.weight.shape[0], : setup.state.weight.shape[1]]


def _update(by_row: list[Tensor], poison: Tensor, rate: Tensor, beta: Tensor, setup: _Setup) -> Tensor:
    """From a batch, and the chains' visible states, hidden sums and hidden states. Returns whether it was applied."""
    batch, v, hidden_sums, h = by_row
    s, low = setup.state, setup.operand.dtype
    visible, hidden = s.weight.shape
    x = batch.to(low)
    mu = product(x, setup.operand).add_(s.hidden_bias).sigmoid_().to(low)
    if not setup.sampled_hidden:
        h = (hidden_sums + s.hidden_bias).sigmoid_().to(low)

    # Summing the rounded values lets centring cancel exactly.
    positive = torch.cat([x.sum(0, dtype=torch.float32), mu.sum(0, dtype=torch.float32)]).add_(poison)
    negative = torch.cat([v.sum(0, dtype=torch.float32), h.sum(0, dtype=torch.float32)])
    rows, chains = setup.rows, setup.chains
    if setup.all_reduce is not None:
        rows, chains = rows.clone(), chains.clone()
        add_up([positive, negative, rows, chains], setup.all_reduce)
    sound = torch.linalg.vector_norm(positive, 1) < torch.inf
    rate, beta = rate * sound, beta * sound

    widths = [len(s.visible_bias), len(s.hidden_bias)]
    visible_mean, hidden_mean = positive.div_(rows).nan_to_num_(0, 0, 0).split(widths)
    for average, fresh in zip(
        (s.visible_average, s.hidden_average), negative.div_(chains).nan_to_num_().split(widths), strict=True
    ):
        average.lerp_(fresh, beta)
    visible_gradient, hidden_gradient = visible_mean - s.visible_average, hidden_mean - s.hidden_average
    s.weight_average.lerp_(_statistic(v, h, setup).div_(chains), beta)

    gradient = _statistic(x, mu, setup).div_(rows).sub_(s.weight_average)
    if setup.centered:
        gradient.addcmul_(s.data_mean[:visible, None], hidden_gradient[:hidden], value=-1)
        gradient.addcmul_(visible_gradient[:visible, None], hidden_mean[:hidden], value=-1)
    if setup.l2 is not None:
        gradient.addcmul_(s.weight, setup.l2, value=-1)
    change = gradient.mul_(rate)
    if setup.l1 is not None:  # a soft threshold
        moved = change.add_(s.weight)
        change = moved.sub_(moved.clamp(-rate * setup.l1, rate * setup.l1)).sub_(s.weight)

    s.visible_bias.addcmul_(visible_gradient, rate)
    if setup.units and setup.units.gaussian:
        change[setup.units.squares].zero_()
        s.visible_bias[setup.units.squares].clamp_(LEAST_PRECISION, MOST_PRECISION)
    s.weight.add_(change)
    s.hidden_bias.addcmul_(hidden_gradient, rate)
    if setup.centered:
        s.visible_bias[:visible].addmv_(change, hidden_mean[:hidden], alpha=-1)
        s.hidden_bias[:hidden].addmv_(change.T, s.data_mean[:visible], alpha=-1)
    return sound


class WeightedUpdates:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.update = tools.fused(_update)

    def _set_up(self, state: WeightedState, rule: UpdateRule, rows: int, all_reduce: AllReduce | None) -> _Setup:
        vectors = ("visible_bias", "hidden_bias", "visible_average", "hidden_average", "data_mean")
        row_count, chain_count, l1, l2 = scalars(state.weight, rows, len(state.chains), rule.l1, rule.l2)
        priors = self.tools.job.rule  # the job's, so that a strength of 0 compiles nothing anew
        assert isinstance(priors, UpdateRule)
        return _Setup(
            state=state._replace(**{name: padded(getattr(state, name)) for name in vectors}),
            operand=blank_operand(state.weight, operand_type(self.tools.job, torch.float16)),
            units=self.tools.job.units,
            centered=rule.centered,
            sampled_hidden=rule.sampled_hidden,
            all_reduce=all_reduce,
            rows=row_count,
            chains=chain_count,
            l1=l1 if priors.l1 else None,
            l2=l2 if priors.l2 else None,
        )

    def _sweep(self, h: Tensor, sweeps: int, chains: Tensor, setup: _Setup) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the last sweep's visible states, hidden sums and hidden states."""
        s, operand = setup.state, stage(setup.state.weight, setup.operand)
        going_down = every_other_draw(
            self.tools.thresholds, s.rng, 0, sweeps, chains, threshold_bias(setup.units, s.visible_bias)
        )
        going_up = every_other_draw(self.tools.thresholds, s.rng, 1, sweeps, chains, s.hidden_bias)
        for visible_thresholds, hidden_thresholds in zip(going_down, going_up, strict=True):
            v = draw_visible(setup.units, product(h, operand.T), visible_thresholds, s.visible_bias, h.dtype)
            sums = product(v, operand)
            h = draw(sums, hidden_thresholds, h.dtype)
        s.rng[1:].add_(2 * sweeps)
        return v, sums, h

    def _filled(self, batch: Tensor, first_chain: int, setup: _Setup) -> Tensor:
        s, operand, missing = setup.state, setup.operand, batch.isnan()
        x = torch.where(missing, filling_start(s.data_mean), batch).to(operand.dtype)
        rows = torch.arange(first_chain, first_chain + len(x), device=x.device)
        going_up, going_down = (
            every_other_draw(self.tools.thresholds, s.rng, first, FILLING_SWEEPS, rows, bias)
            for first, bias in enumerate([s.hidden_bias, threshold_bias(setup.units, s.visible_bias)])
        )
        for hidden_thresholds, visible_thresholds in zip(going_up, going_down, strict=True):
            h = draw(product(x, operand), hidden_thresholds, x.dtype)
            drawn = draw_visible(setup.units, product(h, operand.T), visible_thresholds, s.visible_bias, x.dtype)
            x = torch.where(missing, drawn, x)
        s.rng[1:].add_(2 * FILLING_SWEEPS)
        return x

    def __call__(
        self,
        data: Tensor,
        order: Tensor,
        rates: Tensor,
        betas: Tensor,
        state: WeightedState,
        rule: UpdateRule,
        first_chain: int,
        all_reduce: AllReduce | None,
    ) -> Tensor:
        def take_steps(batches: Tensor, *schedules: Tensor) -> tuple[Tensor]:
            setup = self._set_up(state, rule, batches.shape[1], all_reduce)
            chains = torch.arange(first_chain, first_chain + len(state.chains), device=data.device)
            h, applied = padded(state.chains.to(setup.operand.dtype)), []
            batches = setup.units.expand(batches) if setup.units else batches
            for batch, poison, rate, beta in zip(padded(batches), *schedules, strict=True):
                v, sums, h = self._sweep(h, rule.sweeps, chains, setup)
                batch = self._filled(batch, first_chain, setup) if self.tools.job.fills else batch
                applied.append(self.update([batch, v, sums, h], poison, rate, beta, setup))
            for tensor, padded_tensor in zip(state, setup.state._replace(chains=h), strict=True):
                write_back(tensor, padded_tensor)
            return (torch.stack(applied),)

        results: list[Tensor] = []
        products = self.tools.job._replace(rule=rule).products
        settings = (rule, first_chain, len(state.chains))
        for stretch in stretches(data, order, len(rates), products):
            inputs = (stretch.rows_of(data), stretch.poison, rates[stretch.steps], betas[stretch.steps])
            results += self.tools.run(take_steps, inputs, fixed=state, settings=settings, products=products)
        return torch.cat(results)
