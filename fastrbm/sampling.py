"""Samples of a Bernoulli RBM: exact, by Gibbs sweeps, by parallel tempering, or with some units clamped."""

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.likelihood import bits_of, enumerate_states, smaller_layer_first
from fastrbm.training.loop import steps_between_waits
from fastrbm_kernels.state import Parameters, Tempering

MOST_EXACT_UNITS = 20


class Sampler:
    def __init__(self, parameters: Parameters, rng: Tensor, random: np.random.Generator, precision: str) -> None:
        self.parameters, self.rng, self.random, self.precision = parameters, rng, random, precision

    def _hidden_for(self, visible: Tensor) -> Tensor:
        return visible.new_empty(len(visible), self.parameters.weight.shape[1])

    def sweep(self, visible: Tensor, sweeps: int, clamped: Tensor | None = None) -> Tensor:
        """Advances `visible` in place, in launches short enough for Ctrl-C. Returns the hidden states."""
        weight, hidden = self.parameters.weight, self._hidden_for(visible)
        length = steps_between_waits(weight.device, 2, len(visible), weight.numel())
        for done in range(0, sweeps, length):
            count = min(length, sweeps - done)
            ops.gibbs_sweeps(
                visible, hidden, self.parameters, self.rng, count, clamped=clamped, precision=self.precision
            )
        return hidden

    def visible_from(self, hidden: Tensor) -> Tensor:
        weight, visible_bias, hidden_bias = self.parameters
        swapped = Parameters(weight.T.contiguous(), hidden_bias, visible_bias)
        return Sampler(swapped, self.rng, self.random, self.precision).sweep(hidden.clone(), 1)

    def exact(self, count: int) -> Tensor:
        """Independent draws, by enumerating the smaller layer."""
        oriented = smaller_layer_first(self.parameters)
        chances = torch.cat(list(enumerate_states(oriented))).softmax(0).cpu().numpy()
        numbers = torch.from_numpy(self.random.choice(len(chances), count, p=chances)).to(self.rng.device)
        states = bits_of(numbers, len(oriented.weight)).bool()
        return states if oriented is self.parameters else self.visible_from(states)

    def exchange(
        self, ladder: Tensor, base_bias: Tensor, sweeps: int, turn: int, noise: np.ndarray, first_chain: int = 0
    ) -> Tensor:
        """One round of parallel tempering on `ladder`, (chains, temperatures, visible), whose first rung is the model.

        After the sweeps, neighbouring rungs swap by the Metropolis rule, even and odd pairs in turn. `noise` has a
        uniform for each rung of each chain. Returns the first rung's hidden states.
        """
        chains, rungs, _ = ladder.shape
        rung = torch.arange(rungs, device=ladder.device)
        partner = (rung + 1 - 2 * ((rung + turn) % 2)).clamp(0, rungs - 1)
        own = 1 - (rung / (rungs - 1)).to(base_bias) ** 1.5
        # With the partner's temperature as the next target, a log-weight is one half of the Metropolis log-ratio.
        temperatures = torch.stack([own] * sweeps + [own[partner]]).repeat(1, chains)
        visible = ladder.flatten(0, 1)
        _, hidden, log_weights = ops.gibbs_sweeps(
            *(visible, self._hidden_for(visible), self.parameters, self.rng, sweeps),
            tempering=Tempering(temperatures, base_bias),
            first_chain=first_chain * rungs,
            precision=self.precision,
        )
        halves, thresholds = (
            log_weights.view(chains, rungs),
            torch.from_numpy(np.log(noise)).to(ladder.device, non_blocking=True),
        )
        swaps = thresholds[:, torch.minimum(rung, partner)] < halves + halves[:, partner]
        origin, chain = torch.where(swaps, partner, rung), torch.arange(chains, device=ladder.device)
        ladder.copy_(ladder[chain[:, None], origin])
        return hidden.view(chains, rungs, -1)[chain, origin[:, 0]]

    def tempered(self, visible: Tensor, base_bias: Tensor, sweeps: int, rungs: int) -> Tensor:
        ladder = visible[:, None, :].repeat(1, rungs, 1)
        for turn in range(sweeps):
            self.exchange(ladder, base_bias, 1, turn, 1 - self.random.random(ladder.shape[:2]))
        return ladder[:, 0]

    def impute(self, rows: Tensor, base_bias: Tensor, sweeps: int, draw: bool) -> Tensor:
        """NaN entries become their probability given the rest, or with `draw` a sample."""
        result, (weight, visible_bias, _) = rows.clone(), self.parameters
        incomplete = rows.isnan().any(1)
        given = rows[incomplete].float()
        if not len(given):
            return result
        copies = 1 if draw else min(max(512 // len(given), 4), 64)
        known = ~given.isnan().repeat(copies, 1)
        visible = torch.where(known, given.repeat(copies, 1), base_bias.sigmoid()).contiguous()
        self.sweep(visible, sweeps if draw else (sweeps + 1) // 2, known)
        if not draw:
            looks, total = max(sweeps // 4, 1), torch.zeros_like(visible)
            for _ in range(looks):
                total += torch.addmm(visible_bias, self.sweep(visible, 2, known), weight.T).sigmoid_()
            visible = total.view(copies, *given.shape).mean(0) / looks
        result[incomplete] = torch.where(given.isnan(), visible.to(rows.dtype), rows[incomplete])
        return result
