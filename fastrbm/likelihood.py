"""Free energy, pseudo-likelihood and log Z of a Bernoulli RBM: exact where it can be, else annealed both ways."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from fastrbm import ops
from fastrbm.data.sources import CHUNK_VALUES
from fastrbm.devices import upload
from fastrbm.pacing import paced
from fastrbm.sweeps import checked_sweeps_job, run_sweeps
from fastrbm_kernels import select
from fastrbm_kernels.state import Parameters, Tempering

MOST_EXACT_UNITS = 25
# A short round of annealing shows how many steps would make the interval this narrow.
FIRST_STEPS, MOST_STEPS, WANTED_WIDTH = 1000, 16000, 0.5
# States are enumerated in blocks of this many values, and a GPU is waited for after this many blocks.
_BLOCK_VALUES = {"cpu": 2**17, "cuda": 2**25}
_BLOCKS_BETWEEN_WAITS = 16


@dataclass(frozen=True)
class LogPartition:
    """log Z, and an interval that spans the forward and reverse estimates with their sampling errors."""

    value: float
    lower: float
    upper: float
    exact: bool
    forward: float
    reverse: float
    directions_agree: bool = True

    def __float__(self) -> float:
        return self.value


def free_energy(visible: Tensor, parameters: Parameters) -> Tensor:
    weight, visible_bias, hidden_bias = parameters
    return -(visible @ visible_bias) - softplus(torch.addmm(hidden_bias, visible, weight), threshold=40).sum(1)


def pseudo_likelihood(visible: Tensor, parameters: Parameters, most_units: int) -> Tensor:
    """Each row's sum of log P(one unit | the rest), estimated from evenly spaced units if there are more than
    `most_units`. A hash of the row picks the first, so its score depends on nothing else."""
    weight, visible_bias, hidden_bias = parameters
    width, count = len(weight), min(len(weight), most_units)
    scatter = torch.arange(1, width + 1, device=weight.device).square() * 40503 % 65521
    first = ((visible > 0.5) * scatter).sum(1, keepdim=True)
    units = (first + torch.arange(count, device=weight.device) * width // count) % width
    sums, flips = torch.addmm(hidden_bias, visible, weight), 1 - 2 * visible.gather(1, units)
    rises = flips * visible_bias[units] - softplus(sums).sum(1, keepdim=True)
    at_once = max(CHUNK_VALUES[weight.device.type] // sums.numel(), 1)
    for part, signs, rise in zip(*(tensor.split(at_once, 1) for tensor in (units, flips, rises)), strict=True):
        rise += softplus(weight[part].mul_(signs[:, :, None]).add_(sums[:, None, :])).sum(2)
    return -softplus(rises).mean(1) * width


def bits_of(numbers: Tensor, count: int) -> Tensor:
    return numbers[:, None] >> torch.arange(count, device=numbers.device) & 1


def smaller_layer_first(parameters: Parameters) -> Parameters:
    """The same model, with the layers swapped if that makes the visible one the smaller."""
    weight, visible_bias, hidden_bias = parameters
    return (
        parameters if len(weight) <= weight.shape[1] else Parameters(weight.T.contiguous(), hidden_bias, visible_bias)
    )


def enumerate_states(parameters: Parameters) -> Iterator[Tensor]:
    """Minus the free energy of visible states 0, 1, 2, ..., in float64, a block at a time.

    A state's sums split as a + b over its high and low bits, and log(1 + e^(a+b)) = a + log(e^-a + e^b). Both
    exponentials come from tables, and one logarithm serves a product of several units.
    """
    weight, visible_bias, hidden_bias = (tensor.double() for tensor in parameters)
    (visible, hidden), device = weight.shape, weight.device
    low = min(visible, max(int(math.log2(_BLOCK_VALUES[device.type] / hidden)), 0))
    low_bits = bits_of(torch.arange(2**low, device=device), low).double()
    b, low_terms = weight[:low].T @ low_bits.T, low_bits @ visible_bias[:low]
    group = min(int(700 / (1 + float((weight.abs().sum(0) + hidden_bias.abs()).max()))), 16, hidden)
    padding = -hidden % max(group, 1)
    exp_b = pad(b.exp(), (0, 0, 0, padding))
    for numbers in paced(torch.arange(2 ** (visible - low), device=device).split(256), device):
        high_bits = bits_of(numbers, visible - low).double()
        a = torch.addmm(hidden_bias, high_bits, weight[low:])
        high_terms, exp_minus_a = high_bits @ visible_bias[low:] + a.sum(1), pad(a, (0, padding)).neg().exp()
        for index in paced(range(len(numbers)), device, every=_BLOCKS_BETWEEN_WAITS):
            if group:
                logs = (exp_b + exp_minus_a[index, :, None]).view(group, -1, 2**low).prod(0).log_()
            else:  # weights so large that an exponential would overflow
                logs = torch.logaddexp(b, -a[index, :, None])
            yield logs.sum(0).add_(low_terms).add_(high_terms[index])


def exact_log_partition(parameters: Parameters) -> LogPartition:
    total = parameters.weight.new_tensor(-math.inf, dtype=torch.float64)
    for block in enumerate_states(smaller_layer_first(parameters)):
        total = torch.logaddexp(total, block.logsumexp(0))
    value = float(total)
    return LogPartition(value, value, value, True, value, value)


class Annealer:
    """Moves chains between independent visible units and the model, in the fused sweep kernel."""

    def __init__(self, parameters: Parameters, base_bias: Tensor | None, seed: int, precision: str) -> None:
        self.true_parameters, self.precision = parameters, precision
        # The kernels' operands are fp16. Annealing to that rounded model is exact, and one more weight undoes it.
        weight = parameters.weight
        self.parameters = parameters._replace(
            weight=weight if precision == "highest" else weight.clamp(-6e4, 6e4).half().float()
        )
        self.rng, self.random = ops.random_state(seed, weight.device), np.random.default_rng(seed)
        self.base_bias = self._own_base_bias() if base_bias is None else base_bias

    def _own_base_bias(self) -> Tensor:
        """With no data, short runs find the model's own base rates.

        A start can lock on to the mode nearest to it, so three unlike ones are tried. They count by how much of Z
        they found, but softly, as such short runs misjudge it by several nats.
        """
        weight, visible_bias, _ = self.parameters
        rates, found = [], []
        for self.base_bias in (
            0 * visible_bias,
            visible_bias.clamp(-3, 3),
            (visible_bias + weight.sum(1)).clamp(-3, 3),
        ):
            self.base_bias = ((self.forward(64, 100, runs=3)[0].sum(0) + 1) / 66).logit()
            ends, log_weights = self.forward(64, 200, runs=3)
            rates.append((ends.sum(0) + 0.5) / 65)
            found.append(self.base_log_partition + _log_mean(log_weights)[0])
        return ((weight.new_tensor(found) / 4).softmax(0)[:, None] * torch.stack(rates)).sum(0).logit()

    def _anneal(self, visible: Tensor, ladder: Tensor, runs: int) -> Tensor:
        """`runs` is how many like this one the caller makes."""
        weight = self.parameters.weight
        sweeps = len(ladder) - 1
        job = checked_sweeps_job(self.parameters, len(visible), visible.dtype, self.precision, tempered=True)
        operation = select.choose(job, planned_steps=runs * sweeps).run
        temperatures = ladder.to(weight.dtype).to(weight.device, non_blocking=True)
        tempering = Tempering(temperatures[:, None].expand(-1, len(visible)), self.base_bias)
        return run_sweeps(operation, visible, self.parameters, self.rng, sweeps, tempering=tempering)[1]

    def _rounding(self, visible: Tensor) -> Tensor:
        """log of the true model over the rounded one."""
        states = visible.double()
        rounded, true = (
            free_energy(states, Parameters._make(tensor.double() for tensor in parameters))
            for parameters in (self.parameters, self.true_parameters)
        )
        return rounded - true

    @property
    def base_log_partition(self) -> float:
        return float(softplus(self.base_bias.double(), threshold=40).sum()) + self.parameters.weight.shape[
            1
        ] * math.log(2)

    @staticmethod
    def _ladder(steps: int) -> Tensor:
        """Denser near the model, where chains mix slowest."""
        return 1 - torch.linspace(1, 0, steps + 1, dtype=torch.float64, device="cpu") ** 1.5

    def forward(self, chains: int, steps: int, runs: int = 1) -> tuple[Tensor, Tensor]:
        """The ends of the runs, and log-weights whose exponentials have the mean Z / Z_base."""
        # The first sweep draws from the base exactly.
        visible = self.base_bias.new_zeros(chains, len(self.base_bias), dtype=torch.bool)
        log_weights = self._anneal(visible, self._ladder(steps), runs)
        return visible, log_weights + self._rounding(visible)

    def reverse(self, visible: Tensor, steps: int, runs: int = 1) -> Tensor:
        """From the model's own samples: log-weights whose exponentials have the mean Z_base / Z."""
        return -self._rounding(visible) + self._anneal(visible.clone(), self._ladder(steps).flip(0), runs)

    def resampled(self, visible: Tensor, log_weights: Tensor) -> Tensor:
        chances = log_weights.softmax(0).cpu().numpy()
        return visible[upload(self.random.choice(len(visible), len(visible), p=chances), visible.device)]


def _log_mean(log_weights: Tensor) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    relative = log_weights.softmax(0) * len(log_weights)
    return float(log_weights.logsumexp(0)) - math.log(len(relative)), float(relative.std()) / math.sqrt(len(relative))


def annealed_log_partition(
    annealer: Annealer, chains: int, steps: int | None, model_samples: Tensor | None
) -> LogPartition:
    """The forward estimate tends to be too low and the reverse too high, so together they bracket log Z.

    The reverse runs start from `model_samples`, the training chains, which can know of modes that the forward runs
    miss; or else from the forward runs' ends.
    """
    length = steps or FIRST_STEPS
    while True:
        ends, log_weights = annealer.forward(chains, length, runs=2)
        starts = annealer.resampled(ends, log_weights) if model_samples is None else model_samples
        back, base = annealer.reverse(starts, length, runs=2), annealer.base_log_partition
        (up, up_error), (down, down_error) = _log_mean(log_weights), _log_mean(back)
        forward, reverse = base + up, base - down
        margin = 2 * max(up_error, down_error)
        # Standard errors miss rare heavy weights. The mean log-weights, bounds by Jensen's inequality, do not.
        lower = min(base + float(log_weights.mean()), forward, reverse) - margin
        upper = max(base - float(back.mean()), forward, reverse) + margin
        if steps or length == MOST_STEPS or not upper - lower > WANTED_WIDTH:
            break
        length = min(int(2 * length * ((upper - lower) / WANTED_WIDTH) ** 2), MOST_STEPS)
    agree = abs(forward - reverse) <= min(max(3 * math.hypot(up_error, down_error), 0.1), 1.0)
    # By Markov's inequality the forward estimate is seldom much too high, so a reverse one below it is the wrong one.
    return LogPartition(max(forward, (forward + reverse) / 2), lower, upper, False, forward, reverse, agree)
