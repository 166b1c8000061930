"""Samples of a Bernoulli RBM: exact, by Gibbs sweeps, by parallel tempering, or with some units clamped."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.devices import upload
from fastrbm.likelihood import bits_of, enumerate_states, smaller_layer_first
from fastrbm.pacing import paced, steps_between_waits
from fastrbm.sweeps import checked_sweeps_job, run_sweeps
from fastrbm.tempering import Exchange
from fastrbm_kernels import select
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import Parameters

MOST_EXACT_UNITS = 20


class Sampler:
    """`repeats` is the number of sets of chains that the caller will bring, one after another.

    States that can only be 0 or 1 should be bool, which the fastest kernels need.
    """

    def __init__(self, parameters: Parameters, seed: int, precision: str, repeats: int = 1) -> None:
        self.parameters = parameters
        self.precision = precision
        self.repeats = repeats
        self.rng = ops.random_state(seed, parameters.weight.device)
        self.random = np.random.default_rng(seed)

    def _choose(
        self, parameters: Parameters, states: Tensor, sweeps: int, tempered: bool = False, clamped: bool = False
    ) -> Operation:
        job = checked_sweeps_job(
            parameters, len(states), states.dtype, self.precision, tempered=tempered, clamped=clamped
        )
        return select.choose(job, planned_steps=sweeps * self.repeats).run

    def _rounds(self, count: int, states: Tensor, sweeps_each: int) -> Iterator[int]:
        """range(count), for a loop of short launches."""
        weight = self.parameters.weight
        every = steps_between_waits(weight.device, products=2 * sweeps_each, rows=len(states), weights=weight.numel())
        return paced(range(count), weight.device, every)

    def _sweep(self, parameters: Parameters, states: Tensor, sweeps: int) -> Tensor:
        return run_sweeps(self._choose(parameters, states, sweeps), states, parameters, self.rng, sweeps)[0]

    def sweep(self, visible: Tensor, sweeps: int) -> Tensor:
        """Advances `visible` in place. Returns the hidden states."""
        return self._sweep(self.parameters, visible, sweeps)

    def advanced(self, rows: Tensor, sweeps: int) -> Tensor:
        """New bool states, `sweeps` on from `rows`, which may hold probabilities."""
        dtype = torch.bool if rows.dtype == torch.bool else torch.float32
        visible = rows.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if dtype != torch.bool:
            self.sweep(visible, 1)
            visible = visible.bool()
            sweeps -= 1
        if sweeps:
            self.sweep(visible, sweeps)
        return visible

    def visible_from(self, hidden: Tensor) -> Tensor:
        weight, visible_bias, hidden_bias = self.parameters
        swapped = Parameters(weight.T.contiguous(), hidden_bias, visible_bias)
        return self._sweep(swapped, hidden.clone(), 1)

    def exact(self, count: int) -> Tensor:
        """Independent draws, by enumerating the smaller layer."""
        oriented = smaller_layer_first(self.parameters)
        chances = torch.cat(list(enumerate_states(oriented))).softmax(0).cpu().numpy()
        numbers = upload(self.random.choice(len(chances), count, p=chances), self.rng.device)
        states = bits_of(numbers, len(oriented.weight)).bool()
        return states if oriented is self.parameters else self.visible_from(states)

    def tempered(self, visible: Tensor, base_bias: Tensor, sweeps: int, rungs: int) -> Tensor:
        ladders = visible[:, None, :].repeat(1, rungs, 1)
        states = ladders.flatten(0, 1)
        operation = self._choose(self.parameters, states, sweeps, tempered=True)
        exchange = Exchange(operation, ladders, base_bias, sweeps=1)
        for turn in self._rounds(sweeps, states, sweeps_each=1):
            exchange.round(self.parameters, self.rng, turn, noise=1 - self.random.random(ladders.shape[:2]))
        return ladders[:, 0]

    def impute(self, rows: Tensor, base_bias: Tensor, sweeps: int, draw: bool) -> Tensor:
        """NaN entries become their probability given the rest, or with `draw` a sample."""
        result, (weight, visible_bias, _) = rows.clone(), self.parameters
        incomplete = rows.isnan().any(1)
        given = rows[incomplete].float()
        if not len(given):
            return result
        copies = 1 if draw else min(max(512 // len(given), 4), 64)
        known = ~given.isnan().repeat(copies, 1)
        # Not bool: the known entries, and the start of the others, are probabilities.
        visible = torch.where(known, given.repeat(copies, 1), base_bias.sigmoid()).contiguous()
        burn_in = sweeps if draw else (sweeps + 1) // 2
        looks = 0 if draw else max(sweeps // 4, 1)
        operation = self._choose(self.parameters, visible, burn_in + 2 * looks, clamped=True)
        run_sweeps(operation, visible, self.parameters, self.rng, burn_in, clamped=known)
        if not draw:
            total = torch.zeros_like(visible)
            for _ in self._rounds(looks, visible, sweeps_each=2):
                hidden, _log_weights = run_sweeps(operation, visible, self.parameters, self.rng, 2, clamped=known)
                total += torch.addmm(visible_bias, hidden, weight.T).sigmoid_()
            visible = total.view(copies, *given.shape).mean(0) / looks
        result[incomplete] = torch.where(given.isnan(), visible.to(rows.dtype), rows[incomplete])
        return result
