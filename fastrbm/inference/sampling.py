"""Samples of a Bernoulli RBM: exact, by Gibbs sweeps, by parallel tempering, or with some units clamped."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.inference.annealing import Annealer
from fastrbm.inference.enumeration import bits_of, enumerate_states, smaller_layer_first
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.sweeps import checked_sweeps_job, run_sweeps
from fastrbm.inference.tempering import Exchange
from fastrbm.runtime.devices import upload
from fastrbm.runtime.pacing import paced, steps_between_waits
from fastrbm.runtime.seeds import seed_from
from fastrbm_kernels import select
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI

MOST_EXACT_UNITS = 20
DEFAULT_SWEEPS = 1000
# Chains that run side by side hold at most this many values in a layer.
_VALUES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


class Sampler:
    """The random streams of one computation, which brings `repeats` sets of chains one after another.

    States that can only be 0 or 1 should be bool, which the fastest kernels need.
    """

    def __init__(self, model: BernoulliModel, seed: int, repeats: int = 1) -> None:
        self.parameters = model.parameters
        self.precision = model.precision
        self.repeats = repeats
        self.rng = ops.random_state(seed, model.parameters.weight.device)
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
        return self._sweep(self.parameters.swapped(), hidden.clone(), 1)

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
        result = rows.clone()
        incomplete = rows.isnan().any(1)
        given = rows[incomplete].float()
        if not len(given):
            return result
        copies = 1 if draw else min(max(512 // len(given), 4), 64)
        known = ~given.isnan().repeat(copies, 1)
        # Not bool: the known entries, and the start of the others, are probabilities.
        visible = torch.where(known, given.repeat(copies, 1), BERNOULLI.mean(base_bias.clone())).contiguous()
        burn_in = sweeps if draw else (sweeps + 1) // 2
        looks = 0 if draw else max(sweeps // 4, 1)
        operation = self._choose(self.parameters, visible, burn_in + 2 * looks, clamped=True)
        run_sweeps(operation, visible, self.parameters, self.rng, burn_in, clamped=known)
        if not draw:
            total = torch.zeros_like(visible)
            for _ in self._rounds(looks, visible, sweeps_each=2):
                hidden, _log_weights = run_sweeps(operation, visible, self.parameters, self.rng, 2, clamped=known)
                total += BERNOULLI.mean(self.parameters.visible_sums(hidden))
            visible = total.view(copies, *given.shape).mean(0) / looks
        result[incomplete] = torch.where(given.isnan(), visible.to(rows.dtype), rows[incomplete])
        return result


def starting_points(model: BernoulliModel, count: int, seed: int) -> Tensor:
    """Visible states near the model's distribution: from its training chains, or else by annealing."""
    if model.chains is not None:
        sampler = Sampler(model, seed)
        order = np.resize(sampler.random.permutation(len(model.chains)), count)
        return sampler.visible_from(model.chains[upload(order, model.chains.device)])
    annealer = Annealer(model, seed)
    ends, log_weights = annealer.forward(chains=max(count, 64), steps=1000)
    # Weights correct the shares of the modes, but uneven ones would leave copies of a few chains.
    even = 1 / float(log_weights.softmax(0).square().sum()) > len(ends) / 10
    return (annealer.resampled(ends, log_weights) if even else ends)[:count]


def sample(model: BernoulliModel, count: int, sweeps: int | None, temperatures: int, seed: int) -> Tensor:
    """Bool visible states on the host. They are exact if a layer is small and no way of sweeping was asked for."""
    weight = model.parameters.weight
    if min(weight.shape) <= MOST_EXACT_UNITS and sweeps is None and temperatures == 1:
        return Sampler(model, seed).exact(count).cpu()
    sweeps = sweeps or DEFAULT_SWEEPS
    at_once = max(_VALUES_AT_ONCE[weight.device.type] // (max(weight.shape) * temperatures), 16)
    starts = range(0, count, at_once)
    sampler = Sampler(model, seed, repeats=len(starts))
    parts = []
    for start in starts:
        visible = starting_points(model, min(at_once, count - start), seed_from(sampler.random))
        if temperatures == 1:
            sampler.sweep(visible, sweeps)
        else:
            base_bias = Annealer(model, seed_from(sampler.random)).base_bias
            visible = sampler.tempered(visible, base_bias, sweeps, temperatures)
        parts.append(visible.cpu())
    return torch.cat(parts)
