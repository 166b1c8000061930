"""Chains of a Bernoulli RBM: where they start, and exact draws, Gibbs sweeps and parallel tempering."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.inference.annealing import Annealer, resampled
from fastrbm.inference.enumeration import bits_of, enumerate_states, smaller_layer_first
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.sweeps import checked_sweeps_job, run_sweeps
from fastrbm.inference.tempering import Exchange
from fastrbm.runtime.devices import upload
from fastrbm.runtime.pacing import paced, steps_between_waits
from fastrbm_kernels import select
from fastrbm_kernels.job import jumps_job
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import Given, Parameters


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

    def choose(
        self,
        parameters: Parameters,
        chains: int,
        dtype: torch.dtype,
        sweeps: int,
        *,
        tempered: bool = False,
        clamped: bool = False,
    ) -> Operation:
        job = checked_sweeps_job(parameters, chains, dtype, self.precision, tempered=tempered, clamped=clamped)
        return select.choose(job, planned_steps=sweeps * self.repeats).run

    def choose_jumps(
        self, chains: int, anchors: Tensor, times: int, given: Given | None = None
    ) -> Callable[[Tensor], Tensor]:
        """A function that offers each of so many chains a jump. It moves their bool hidden states in place."""
        weight, highest = self.parameters.weight, self.precision == "highest"
        job = jumps_job(weight, anchors.dtype, len(anchors), chains, highest, clamped=given is not None)
        operation = select.choose(job, planned_steps=times * self.repeats).run
        return lambda hidden: operation(hidden, anchors, self.parameters, self.rng, 0, given, 0)

    def choose_way_down(self, chains: int, times: int = 1) -> Callable[[Tensor], Tensor]:
        """A function that draws visible states, given the bool hidden ones of so many chains."""
        swapped = self.parameters.swapped()
        operation = self.choose(swapped, chains, torch.bool, sweeps=times)
        return lambda hidden: run_sweeps(operation, hidden.clone(), swapped, self.rng, 1)[0]

    def rounds(self, count: int, states: Tensor, sweeps_each: int) -> Iterator[int]:
        """range(count), for a loop of short launches."""
        weight = self.parameters.weight
        every = steps_between_waits(weight.device, products=2 * sweeps_each, rows=len(states), weights=weight.numel())
        return paced(range(count), weight.device, every)

    def sweep(self, visible: Tensor, sweeps: int) -> Tensor:
        """Advances `visible` in place. Returns the hidden states."""
        operation = self.choose(self.parameters, len(visible), visible.dtype, sweeps)
        return run_sweeps(operation, visible, self.parameters, self.rng, sweeps)[0]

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
        return self.choose_way_down(len(hidden))(hidden.bool())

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
        operation = self.choose(self.parameters, len(states), states.dtype, sweeps, tempered=True)
        exchange = Exchange(operation, ladders, base_bias, sweeps=1)
        for turn in self.rounds(sweeps, states, sweeps_each=1):
            exchange.round(self.parameters, self.rng, turn, noise=1 - self.random.random(ladders.shape[:2]))
        return ladders[:, 0]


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
    return (resampled(ends, log_weights, len(ends), annealer.random) if even else ends)[:count]
