"""Chains of an RBM: where they start, and exact draws, Gibbs sweeps and parallel tempering."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.inference.annealing import Annealer, resampled
from fastrbm.inference.enumeration import bits_of, enumerates_hidden, log_weights_of_states
from fastrbm.inference.model import StochasticModel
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

    def __init__(self, model: StochasticModel, seed: int, repeats: int = 1) -> None:
        self.model = model
        self.parameters = model.parameters
        self.units = model.units
        self.precision = model.precision
        self.repeats = repeats
        self.rng = ops.random_state(seed, model.parameters.weight.device)
        self.random = np.random.default_rng(seed)

    def invert(self, quantiles: Callable[[Tensor], Tensor], chains: int, columns: int) -> Tensor:
        """This and `sample` serve draws that no kernel makes."""
        uniforms = self.random.random((chains, columns), np.float32).clip(min=2**-24)
        return quantiles(upload(uniforms, self.rng.device))

    def sample(self, probabilities: Tensor) -> Tensor:
        return self.invert(lambda uniforms: uniforms.lt_(probabilities), *probabilities.shape)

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
        job = checked_sweeps_job(
            parameters, chains, dtype, self.precision, tempered=tempered, clamped=clamped, units=self.units
        )
        return select.choose(job, planned_steps=sweeps * self.repeats).run

    def choose_jumps(
        self, chains: int, anchors: Tensor, times: int, given: Given | None = None
    ) -> Callable[[Tensor], Tensor]:
        """A function that offers each of so many chains a jump. It moves their bool hidden states in place."""
        weight, highest = self.parameters.weight, self.precision == "highest"
        job = jumps_job(
            weight, anchors.dtype, len(anchors), chains, highest, clamped=given is not None, units=self.units
        )
        operation = select.choose(job, planned_steps=times * self.repeats).run
        return lambda hidden: operation(hidden, anchors, self.parameters, self.rng, 0, given, 0)

    def choose_way_down(self, chains: int, times: int = 1) -> Callable[[Tensor], Tensor]:
        """A function that draws visible states, given the bool hidden ones of so many chains."""
        if not self.model.is_binary:
            units, sums = self.units, self.parameters.visible_sums
            return lambda hidden: units.draw(sums(hidden.float()), self).to(units.state_type)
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
        """New states, `sweeps` on from `rows`. Those of a Bernoulli RBM may hold probabilities."""
        dtype = torch.float32 if self.model.is_binary and rows.dtype != torch.bool else self.units.state_type
        visible = rows.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if dtype != self.units.state_type:
            self.sweep(visible, 1)
            visible = visible.bool()
            sweeps -= 1
        if sweeps:
            self.sweep(visible, sweeps)
        return visible

    def visible_from(self, hidden: Tensor) -> Tensor:
        return self.choose_way_down(len(hidden))(hidden.bool())

    def exact(self, count: int) -> Tensor:
        """Independent draws, by enumerating a layer."""
        of_hidden = enumerates_hidden(self.model)
        chances = torch.cat(list(log_weights_of_states(self.model))).softmax(0).cpu().numpy()
        numbers = upload(self.random.choice(len(chances), count, p=chances), self.rng.device)
        states = bits_of(numbers, self.parameters.weight.shape[of_hidden]).bool()
        return self.visible_from(states) if of_hidden else states

    def tempered(self, visible: Tensor, base_bias: Tensor, sweeps: int, rungs: int) -> Tensor:
        ladders = visible[:, None, :].repeat(1, rungs, 1)
        states = ladders.flatten(0, 1)
        operation = self.choose(self.parameters, len(states), states.dtype, sweeps, tempered=True)
        exchange = Exchange(operation, ladders, base_bias, sweeps=1)
        for turn in self.rounds(sweeps, states, sweeps_each=1):
            exchange.round(self.parameters, self.rng, turn, noise=1 - self.random.random(ladders.shape[:2]))
        return ladders[:, 0]


def starting_points(model: StochasticModel, count: int, seed: int) -> Tensor:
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
