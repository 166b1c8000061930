"""log Z of a Bernoulli RBM: exact where it can be, else annealed both ways."""

import math
from dataclasses import dataclass

import torch

from fastrbm.inference.annealing import Annealer, log_mean
from fastrbm.inference.enumeration import enumerate_states, smaller_layer_first
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.runtime.seeds import Purpose, generator, seed_from
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.state import Parameters

MOST_EXACT_UNITS = 25
# A short round of annealing shows how many steps would make the interval this narrow.
FIRST_STEPS = 1000
MOST_STEPS = 16000
WANTED_WIDTH = 0.5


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


def exact_log_partition(parameters: Parameters) -> LogPartition:
    total = parameters.weight.new_tensor(-math.inf, dtype=torch.float64)
    for block in enumerate_states(smaller_layer_first(parameters)):
        total = torch.logaddexp(total, block.logsumexp(0))
    value = float(total)
    return LogPartition(value, lower=value, upper=value, exact=True, forward=value, reverse=value)


@full_precision()
def annealed_log_partition(model: BernoulliModel, chains: int, steps: int | None, seed: int) -> LogPartition:
    """The forward estimate tends to be too low and the reverse too high, so together they bracket log Z.

    The reverse runs start from the training chains, which can know of modes that the forward runs miss; or else from
    the forward runs' ends. With no `steps`, the runs lengthen until the interval is narrow.
    """
    seeds = generator(seed, Purpose.ANNEAL)
    model_samples = None
    if model.chains is not None:
        model_samples = starting_points(model, chains, seed_from(seeds))
        Sampler(model, seed_from(seeds)).sweep(model_samples, 200)
    annealer = Annealer(model, seed_from(seeds))
    base = annealer.base_log_partition
    length = steps or FIRST_STEPS
    while True:
        ends, forward_weights = annealer.forward(chains, length, runs=2)
        starts = annealer.resampled(ends, forward_weights) if model_samples is None else model_samples
        reverse_weights = annealer.reverse(starts, length, runs=2)
        up, up_error = log_mean(forward_weights)
        down, down_error = log_mean(reverse_weights)
        forward = base + up
        reverse = base - down
        margin = 2 * max(up_error, down_error)
        # Standard errors miss rare heavy weights. The mean log-weights, bounds by Jensen's inequality, do not.
        lower = min(base + float(forward_weights.mean()), forward, reverse) - margin
        upper = max(base - float(reverse_weights.mean()), forward, reverse) + margin
        if steps or length == MOST_STEPS or not upper - lower > WANTED_WIDTH:
            break
        length = min(int(2 * length * ((upper - lower) / WANTED_WIDTH) ** 2), MOST_STEPS)
    return LogPartition(
        # By Markov's inequality the forward estimate is seldom much too high, so a reverse one below it is wrong.
        value=max(forward, (forward + reverse) / 2),
        lower=lower,
        upper=upper,
        exact=False,
        forward=forward,
        reverse=reverse,
        directions_agree=abs(forward - reverse) <= min(max(3 * math.hypot(up_error, down_error), 0.1), 1.0),
    )
