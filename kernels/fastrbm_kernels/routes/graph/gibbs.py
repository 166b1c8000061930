"""The sweeps of reference/gibbs.py. A plain half-sweep is one product and one comparison."""

from functools import partial

import torch
from torch import Tensor

from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.routes.graph.noise import draw, draw_visible, every_other_draw, threshold_bias
from fastrbm_kernels.routes.graph.operands import blank_operand, operand_type, padded, product, stage, write_back
from fastrbm_kernels.routes.graph.replay import graph_lengths
from fastrbm_kernels.routes.graph.tools import Tools
from fastrbm_kernels.state import Parameters, Tempering


def _tempered_sweep(
    by_chain: list[Tensor], model: Parameters, base: Tensor, units: Mixed | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new visible and hidden states, and what the log-weights gain.

    The model's biases are less the base's. The thresholds are made with those, and `base` is the visible one.
    """
    v, hidden_thresholds, visible_thresholds, now, change, *clamped = by_chain
    h = draw(product(v, model.weight).add_(model.hidden_bias).mul_(now[:, None]), hidden_thresholds, v.dtype)
    field = product(h, model.weight.T).add_(model.visible_bias)
    drawn = draw_visible(units, field * now[:, None], visible_thresholds, base, v.dtype)
    v = torch.where(clamped[0], v, drawn) if clamped else drawn
    return v, h, change * (field.mul_(v).sum(1) + (h * model.hidden_bias).sum(1))


class GibbsSweeps:
    """Every tensor is an input of the graphs, so that one graph serves all chains and models of its shape."""

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.units = tools.job.units
        self.tempered_sweep = tools.fused(_tempered_sweep) if tools.job.tempered else _tempered_sweep

    def _thresholds(self, rng: Tensor, sweeps: int, chains: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> zip:
        return zip(
            every_other_draw(self.tools.thresholds, rng, 0, sweeps, chains, hidden_bias),
            every_other_draw(self.tools.thresholds, rng, 1, sweeps, chains, threshold_bias(self.units, visible_bias)),
            strict=True,
        )

    def _plain(
        self,
        sweeps: int,
        v: Tensor,
        rng: Tensor,
        chains: Tensor,
        operand: Tensor,
        visible_bias: Tensor,
        hidden_bias: Tensor,
        *clamped: Tensor,
    ) -> tuple[Tensor, ...]:
        for hidden_thresholds, visible_thresholds in self._thresholds(rng, sweeps, chains, hidden_bias, visible_bias):
            h = draw(product(v, operand), hidden_thresholds, v.dtype)
            drawn = draw_visible(self.units, product(h, operand.T), visible_thresholds, visible_bias, v.dtype)
            v = torch.where(clamped[0], v, drawn) if clamped else drawn
        return v, h

    def _tempered(
        self,
        ladder: Tensor,
        visible_base: Tensor,
        hidden_base: Tensor,
        v: Tensor,
        rng: Tensor,
        chains: Tensor,
        operand: Tensor,
        visible_bias: Tensor,
        hidden_bias: Tensor,
        *clamped: Tensor,
    ) -> tuple[Tensor, ...]:
        model = Parameters(operand, visible_bias - visible_base, hidden_bias - hidden_base)
        changes, gains = ladder.diff(dim=0), []
        thresholds = self._thresholds(rng, len(ladder) - 1, chains, hidden_base, visible_base)
        for sweep, (hidden_thresholds, visible_thresholds) in enumerate(thresholds):
            by_chain = [v, hidden_thresholds, visible_thresholds, ladder[sweep], changes[sweep], *clamped]
            v, h, gain = self.tempered_sweep(by_chain, model, visible_base, self.units)
            gains.append(gain)
        return v, h, torch.stack(gains).sum(0, dtype=torch.float64)

    def __call__(
        self,
        visible: Tensor,
        hidden: Tensor,
        parameters: Parameters,
        rng: Tensor,
        sweeps: int,
        tempering: Tempering | None,
        clamped: Tensor | None,
        first_chain: int,
    ) -> Tensor:
        weight, dtype = parameters.weight, operand_type(self.tools.job, torch.float16)
        chains = torch.arange(first_chain, first_chain + len(visible), device=weight.device)
        others = [rng, chains, stage(weight, blank_operand(weight, dtype)), *map(padded, parameters[1:])]
        others += [] if clamped is None else [padded(clamped)]
        run = partial(self.tools.run, fixed=(), products=2)

        v, done = padded(visible.to(dtype)), 0
        log_weights = weight.new_zeros(0 if tempering is None else len(v), dtype=torch.float64)
        for length in graph_lengths(sweeps, products=2):
            if tempering is None:
                v, h = run(partial(self._plain, length), [v, *others], settings=length)
            else:
                ladder = tempering.inverse_temperatures[done : done + length + 1].contiguous()
                bases = map(padded, tempering.base_bias.split(list(weight.shape)))
                v, h, gain = run(self._tempered, [ladder, *bases, v, *others], settings=length)
                log_weights += gain
            rng[1:].add_(2 * length)
            done += length

        write_back(hidden, h)
        drawn = v[:, : visible.shape[1]]
        # Clamped entries keep the caller's own values, not their rounded copies.
        visible.copy_(drawn if clamped is None else torch.where(clamped, visible, drawn.to(visible.dtype)))
        return log_weights
