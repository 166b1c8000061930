"""What the operations take and change. Rows are samples, and every weight matrix is (visible, hidden)."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# Constants of the stable rule; docs/algorithms.md gives the rule in full.
BIAS_GAIN = 16.0
STEP_FRACTION = 0.5
LONGEST_MOVE = 0.25
MOST_MOMENTUM = 0.9
MOMENTUM_ROWS = 16.0
CENTRING_ROWS = 64.0

# A step's log row: mean squared error, then step size, numerator and denominator, each as (hidden, visible).
# A rule with one joint step writes it twice.
LOG_ERROR, LOG_STEPS, LOG_NUMERATORS, LOG_DENOMINATORS, LOG_WIDTH = 0, 1, 3, 5, 7

# One Philox call serves chains c and c + 8, so a share of the chains must start at a multiple of this.
CHAIN_ALIGNMENT = 16

# Replaces a tensor by its sum over all ranks, in place.
AllReduce = Callable[[Tensor], None]


class Parameters(NamedTuple):
    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor


class AdaptiveState(NamedTuple):
    """A ReLU model in training. It sees `data * scale - visible_mean`; the published rule keeps both means at 0."""

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    weight_velocity: Tensor
    visible_velocity: Tensor
    hidden_velocity: Tensor
    visible_mean: Tensor
    hidden_mean: Tensor
    scale: Tensor


class Rule(NamedTuple):
    """How a ReLU model steps. `linear_output` is for the reconstruction, or for a supervised layer's output."""

    name: str = "stable"
    positive_slope: float = 1.0
    negative_slope: float = 0.01
    linear_output: bool = False
    constant_step: float = 0.0
    target_scale: float = 1.0  # multiplies a supervised layer's targets

    @property
    def slopes(self) -> tuple[float, float]:
        return self.positive_slope, self.negative_slope

    @property
    def output_slopes(self) -> tuple[float, float]:
        return (1.0, 1.0) if self.linear_output else self.slopes


class Passes(NamedTuple):
    """The three passes over one batch, and the terms of its step as (hidden, visible)."""

    hidden: Tensor
    reconstruction: Tensor
    second_hidden: Tensor
    numerators: Tensor
    denominators: Tensor


class WeightedState(NamedTuple):
    """A Bernoulli model in training. `chains` holds hidden states, and `rng` is (seed, draw number) in int64."""

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    weight_average: Tensor
    visible_average: Tensor
    hidden_average: Tensor
    data_mean: Tensor
    chains: Tensor
    rng: Tensor


class UpdateRule(NamedTuple):
    """How a Bernoulli model steps. `sampled_hidden` takes the chains' states in place of their probabilities."""

    sweeps: int = 1
    l1: float = 0.0
    l2: float = 0.0
    centered: bool = True
    sampled_hidden: bool = False


class Tempering(NamedTuple):
    """Sweep t of chain c targets `model ** b * base ** (1 - b)`, where b is `inverse_temperatures[t, c]`.

    The base has independent visible units with logits `base_bias`. `inverse_temperatures` has one more row than
    there are sweeps: after each sweep a chain's log-weight grows by the log-ratio of the next target to this one.
    """

    inverse_temperatures: Tensor
    base_bias: Tensor
