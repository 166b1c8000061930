"""log Z: exact where it can be, else annealed both ways."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor

from fastrbm.inference.annealing import Annealer, log_mean, resampled
from fastrbm.inference.enumeration import log_weights_of_states
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import Modes
from fastrbm.inference.samples import sweep_and_jump
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.inference.strata import Runs, Stratum, strata_of, weighed
from fastrbm.runtime.seeds import Purpose, generator, seed_from
from fastrbm_kernels.precision import full_precision

MOST_EXACT_UNITS = 25
# A short round of annealing shows how many steps would make the interval this narrow.
FIRST_STEPS = 1000
MOST_STEPS = 16000
WANTED_WIDTH = 0.5
# By Markov's inequality, a forward estimate is this much too high in at most one run of twenty.
LUCKY_EXCESS = 3.0


@dataclass(frozen=True)
class LogPartition:
    """log Z, as `BernoulliRBM.log_partition` returns it. `float(...)` gives its value.

    Attributes:
        value: The best estimate.
        lower, upper: An interval that spans both estimates with their sampling errors.
        exact: Whether every state was enumerated. All the numbers are then equal.
        forward, reverse: The estimates from annealing towards the model and away from it.
        directions_agree: Whether those two agree within their errors.

    Example:
        >>> coins = fastrbm.BernoulliRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0])
        >>> round(float(np.exp(float(coins.log_partition()))))
        8
    """

    value: float
    lower: float
    upper: float
    exact: bool
    forward: float
    reverse: float
    directions_agree: bool = True

    def __float__(self) -> float:
        return self.value


def exact_log_partition(model: StochasticModel) -> LogPartition:
    total = model.parameters.weight.new_tensor(-math.inf, dtype=torch.float64)
    for block in log_weights_of_states(model):
        total = torch.logaddexp(total, block.logsumexp(0))
    value = float(total)
    return LogPartition(value, lower=value, upper=value, exact=True, forward=value, reverse=value)


def _bracket(runs: Runs, steps: int, model_samples: Tensor | None) -> list[float]:
    """The stratum's log mass: forward, reverse, and the bounds below and above; then the two standard errors."""
    annealer = runs.stratum.annealer
    starts = model_samples
    if starts is None:
        starts = resampled(runs.ends, runs.log_weights, len(runs.ends), annealer.random)
    reverse_weights = annealer.reverse(starts, steps, runs=2)
    inside = runs.log_weights[runs.log_weights > -math.inf]
    base = annealer.base_log_partition + math.log(len(inside) / len(runs.ends))
    down, down_error = log_mean(reverse_weights)
    # Standard errors miss rare heavy weights. The mean log-weights, bounds by Jensen's inequality, do not.
    bounds = [base + float(inside.mean()), base - float(reverse_weights.mean())]
    return [runs.log_mass, base - down, *bounds, runs.error, down_error]


def _estimate(found: list[Runs], steps: int, model_samples: Tensor | None = None) -> LogPartition:
    """The forward estimate tends to be too low and the reverse too high, so together they bracket log Z."""
    brackets = np.array([_bracket(runs, steps, model_samples) for runs in found])
    forward, reverse, lower, upper = logsumexp(brackets[:, :4], axis=0).tolist()
    up_error, down_error = np.linalg.norm(softmax(brackets[:, :2], axis=0) * brackets[:, 4:], axis=0).tolist()
    margin = 2 * max(up_error, down_error)
    return LogPartition(
        # By Markov's inequality the forward estimate is seldom much too high, so a reverse one below it is wrong.
        value=max(forward, (forward + reverse) / 2),
        lower=min(lower, forward, reverse) - margin,
        upper=max(upper, forward, reverse) + margin,
        exact=False,
        forward=forward,
        reverse=reverse,
        directions_agree=abs(forward - reverse) <= min(max(3 * math.hypot(up_error, down_error), 0.1), 1.0),
    )


@full_precision()
def annealed_log_partition(
    model: StochasticModel, modes: Modes, chains: int, steps: int | None, seed: int
) -> LogPartition:
    """Anneals the whole model, and each of its modes. Those serve if they find more mass, or leave much less doubt.

    The whole model's reverse runs start from the training chains, if there are any, and all others from the forward
    runs' ends. With no `steps`, the runs lengthen until the interval is narrow.
    """
    seeds = generator(seed, Purpose.ANNEAL)
    model_samples = None
    if model.chains is not None:
        model_samples = starting_points(model, chains, seed_from(seeds))
        sweep_and_jump(Sampler(model, seed_from(seeds)), model_samples, 200, modes)
    length = steps or FIRST_STEPS
    strata = [Stratum(Annealer(model, seed_from(seeds)))]
    result = _estimate(weighed(strata, chains, length), length, model_samples)

    # Strata take turns, so many of them get fewer steps each.
    count = len(modes.base_biases)
    shorter = steps or min(FIRST_STEPS, 8 * FIRST_STEPS // count)
    if count > 1 and (found := weighed(strata_of(model, modes, seeds), chains, shorter)):
        by_modes = _estimate(found, shorter)
        is_narrower = 2 * (by_modes.upper - by_modes.lower) < result.upper - result.lower
        misses_mass = by_modes.upper < max(result.lower, result.forward - LUCKY_EXCESS)
        if by_modes.lower > result.value or (is_narrower and not misses_mass):
            strata, model_samples, result, length = [runs.stratum for runs in found], None, by_modes, shorter

    most_steps = min(MOST_STEPS, 4 * MOST_STEPS // len(strata))
    while not steps and length < most_steps and (width := result.upper - result.lower) > WANTED_WIDTH:
        length = min(int(2 * length * (width / WANTED_WIDTH) ** 2), most_steps)
        if found := weighed(strata, chains, length):
            result = _estimate(found, length, model_samples)
    return result
