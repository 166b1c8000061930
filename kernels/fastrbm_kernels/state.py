"""What the operations take and change. Rows are samples, and every weight matrix is (visible, hidden)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.units import Rectified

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

# Chains see W in fp16: no further from 0 than this, and on a CPU as multiples of this.
LARGEST_OPERAND, OPERAND_GRID = 6e4, 2.0**-14

# A scout is the visible state reached by so many sweeps from random hidden ones.
SCOUT_SWEEPS = 3

# An update fills a row's missing cells by so many sweeps. They start from their means, rounded to be exact in fp16.
FILLING_SWEEPS, FILLING_GRID = 5, 2.0**-8

# Replaces a tensor by its sum over all ranks, in place.
AllReduce = Callable[[Tensor], None]


class Parameters(NamedTuple):
    """A model in the data's own units.

    Attributes:
        weight: (visible, hidden).
        visible_bias: (visible,).
        hidden_bias: (hidden,).
    """

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor

    def hidden_sums(self, visible: Tensor) -> Tensor:
        """(rows, hidden), for `visible` of (rows, visible)."""
        return torch.addmm(self.hidden_bias, visible, self.weight)

    def visible_sums(self, hidden: Tensor) -> Tensor:
        """(rows, visible), for `hidden` of (rows, hidden)."""
        return torch.addmm(self.visible_bias, hidden, self.weight.T)

    def to(self, target: Tensor | torch.dtype) -> "Parameters":
        """In the type `target`, or in that tensor's type and on its device."""
        return Parameters(self.weight.to(target), self.visible_bias.to(target), self.hidden_bias.to(target))

    def swapped(self) -> "Parameters":
        """The same RBM with its layers' roles exchanged."""
        return Parameters(self.weight.T.contiguous(), self.hidden_bias, self.visible_bias)


class AdaptiveState(NamedTuple):
    """A ReLU model in training, as `ops.adaptive_state` makes it. It sees `data * scale - visible_mean`.

    Attributes:
        weight, visible_bias, hidden_bias: The parameters for the scaled, centred data.
        weight_velocity, visible_velocity, hidden_velocity: Their momentum.
        visible_mean, hidden_mean: (visible,) and (hidden,): the centres. The published rule keeps both at 0.
        scale: (visible,): multiplies each column of the data.
    """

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
    """How a ReLU model steps.

    Attributes:
        name: "stable", "published" or "constant".
        positive_slope, negative_slope: The activation's slopes. Only the published rule takes any two.
        linear_output: Whether the reconstruction, or a supervised layer's output, has no activation.
        constant_step: The step of the constant rule.
        target_scale: Multiplies a supervised layer's targets.
    """

    name: str = "stable"
    positive_slope: float = 1.0
    negative_slope: float = 0.01
    linear_output: bool = False
    constant_step: float = 0.0
    target_scale: float = 1.0

    @property
    def slopes(self) -> tuple[float, float]:
        """(positive, negative) of an RBM's hidden units."""
        return self.positive_slope, self.negative_slope

    @property
    def output_slopes(self) -> tuple[float, float]:
        """(positive, negative) of the reconstruction, or of a supervised layer's output."""
        return (1.0, 1.0) if self.linear_output else self.slopes

    @property
    def units(self) -> Rectified:
        """The units with `slopes`."""
        return Rectified(*self.slopes)

    @property
    def output_units(self) -> Rectified:
        """The units with `output_slopes`."""
        return Rectified(*self.output_slopes)


class Passes(NamedTuple):
    """What `ops.adaptive_passes` returns for one batch, in the state's scaled units.

    Attributes:
        hidden, second_hidden: (rows, hidden): the forward passes from the data and from the reconstruction.
        reconstruction: (rows, visible).
        numerators, denominators: (2,): the terms of the step size, as (hidden, visible).
    """

    hidden: Tensor
    reconstruction: Tensor
    second_hidden: Tensor
    numerators: Tensor
    denominators: Tensor


class WeightedState(NamedTuple):
    """A Bernoulli model in training, as `ops.weighted_state` makes it.

    Attributes:
        weight, visible_bias, hidden_bias: The parameters.
        weight_average, visible_average, hidden_average: In the parameters' shapes, the beta-weighted averages of the
            chains' statistics. They are not averages of the parameters.
        data_mean: (visible,): the centre of a centred gradient.
        chains: (chains, hidden): the persistent hidden states.
        rng: (2,) int64: the seed and the draw number.
    """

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
    """How a Bernoulli model steps.

    Attributes:
        sweeps: Block-Gibbs sweeps of the chains for each update.
        l1, l2: Priors on the weights. L1 is a soft threshold.
        centered: Whether the gradient is centred.
        sampled_hidden: Whether the chains' statistic takes their hidden states in place of the probabilities.
    """

    sweeps: int = 1
    l1: float = 0.0
    l2: float = 0.0
    centered: bool = True
    sampled_hidden: bool = False


class Tempering(NamedTuple):
    """Sweep t of chain c targets `model ** b * base ** (1 - b)`, where b is `inverse_temperatures[t, c]`.

    Attributes:
        inverse_temperatures: (sweeps + 1, chains), with any strides. After each sweep a chain's log-weight grows by
            the log-ratio of the next row's target to this one's.
        base_bias: (visible + hidden,): the logits of the base's independent units. `ops.gibbs_sweeps` also takes
            those of the visible units alone, and gives the hidden ones 0.
    """

    inverse_temperatures: Tensor
    base_bias: Tensor


class Given(NamedTuple):
    """What each chain of a jump is conditioned on.

    Attributes:
        values, known: (chains, visible): the visible values, and in bool which of them are fixed.
        log_chances: (chains, anchors): how likely it is to propose from each anchor.
    """

    values: Tensor
    known: Tensor
    log_chances: Tensor
