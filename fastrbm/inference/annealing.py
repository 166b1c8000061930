"""Annealed importance sampling: moves chains between independent units and the model."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm import ops
from fastrbm.inference.likelihood import free_energy
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.sweeps import checked_sweeps_job, run_sweeps
from fastrbm.runtime.devices import upload
from fastrbm_kernels import select
from fastrbm_kernels.state import LARGEST_OPERAND, OPERAND_GRID, Parameters, Tempering
from fastrbm_kernels.units import BERNOULLI


def log_mean(log_weights: Tensor) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    count = len(log_weights)
    relative = log_weights.softmax(0) * count
    return float(log_weights.logsumexp(0)) - math.log(count), float(relative.std()) / math.sqrt(count)


def resampled(visible: Tensor, log_weights: Tensor, count: int, random: np.random.Generator) -> Tensor:
    chances = log_weights.softmax(0).cpu().numpy()
    return visible[upload(random.choice(len(visible), count, p=chances), visible.device)]


def as_kernels_see(model: StochasticModel) -> Parameters:
    """Their operands are fp16. Annealing to that rounded model is exact, and one more weight undoes it."""
    if model.precision == "highest":
        return model.parameters
    weight = model.parameters.weight.clamp(-LARGEST_OPERAND, LARGEST_OPERAND)
    return model.parameters._replace(weight=weight.div_(OPERAND_GRID).round_().mul_(OPERAND_GRID).half().float())


def _ladder(steps: int) -> Tensor:
    """Denser near the model, where chains mix slowest."""
    return 1 - torch.linspace(1, 0, steps + 1, dtype=torch.float64, device="cpu") ** 1.5


class Annealer:
    """The random streams of one computation. `runs` says how many runs like the present one it will make."""

    def __init__(self, model: StochasticModel, seed: int, rounded: Parameters | None = None) -> None:
        """Annealers of one model can share its `rounded` copy, from `as_kernels_see`."""
        self.model = model
        self.rounded = rounded or as_kernels_see(model)
        self.rng = ops.random_state(seed, self.rounded.weight.device)
        self.random = np.random.default_rng(seed)
        self.base_bias = self._own_base_bias() if model.base_bias is None else model.base_bias

    def _own_base_bias(self) -> Tensor:
        """With no data, short runs find the model's own base rates.

        A start can lock on to the mode nearest to it, so three unlike ones are tried. They count by how much of Z
        they found, but softly, as such short runs misjudge it by several nats.
        """
        weight, visible_bias, _ = self.rounded
        visible, hidden = weight.shape
        units, rates, found = self.model.units, [], []
        for start in (0 * visible_bias, visible_bias.clamp(-3, 3), (visible_bias + weight.sum(1)).clamp(-3, 3)):
            self.base_bias = pad(start, (0, hidden))
            self.base_bias[:visible] = units.bias_for(self.forward(chains=64, steps=100, runs=3)[0].float().mean(0), 32)
            ends, log_weights = self.forward(chains=64, steps=200, runs=3)
            rates.append(ends.float().mean(0))
            found.append(self.base_log_partition + log_mean(log_weights)[0])
        shares = (weight.new_tensor(found) / 4).softmax(0)
        return pad(units.bias_for(shares @ torch.stack(rates), 64), (0, hidden))

    def _anneal(self, visible: Tensor, ladder: Tensor, runs: int) -> Tensor:
        weight = self.rounded.weight
        sweeps = len(ladder) - 1
        job = checked_sweeps_job(
            self.rounded, len(visible), visible.dtype, self.model.precision, tempered=True, units=self.model.units
        )
        operation = select.choose(job, planned_steps=runs * sweeps).run
        temperatures = ladder.to(weight.dtype).to(weight.device, non_blocking=True)
        tempering = Tempering(temperatures[:, None].expand(-1, len(visible)), self.base_bias)
        return run_sweeps(operation, visible, self.rounded, self.rng, sweeps, tempering=tempering)[1]

    def _rounding(self, visible: Tensor) -> Tensor:
        """log of the true model over the rounded one."""
        states = visible.double()
        return free_energy(states, self.rounded) - free_energy(states, self.model.parameters)

    @property
    def base_log_partition(self) -> float:
        visible, hidden = self.base_bias.double().split(list(self.rounded.weight.shape))
        return float(self.model.units.log_normaliser(visible).sum() + BERNOULLI.log_normaliser(hidden).sum())

    def forward(self, chains: int, steps: int, runs: int = 1) -> tuple[Tensor, Tensor]:
        """The ends of the runs, and log-weights whose exponentials have the mean Z / Z_base."""
        # The first sweep draws from the base exactly.
        visible = self.base_bias.new_zeros(chains, len(self.rounded.weight), dtype=self.model.units.state_type)
        log_weights = self._anneal(visible, _ladder(steps), runs)
        return visible, log_weights + self._rounding(visible)

    def reverse(self, visible: Tensor, steps: int, runs: int = 1) -> Tensor:
        """From the model's own samples: log-weights whose exponentials have the mean Z_base / Z."""
        return -self._rounding(visible) + self._anneal(visible.clone(), _ladder(steps).flip(0), runs)
