"""Weighs each mode by annealing from a base of its own. From one base for all, every run may end in the same mode."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastrbm.inference.annealing import Annealer, as_kernels_see, log_mean
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.modes import Modes
from fastrbm.runtime.seeds import seed_from

FEWEST_CHAINS = 32
# A mode whose mass is this many nats below the largest is left out.
NEGLIGIBLE = 10.0


class Stratum(NamedTuple):
    """One mode, or with no `modes` the whole model."""

    annealer: Annealer
    modes: Modes | None = None
    number: int = 0


class Runs(NamedTuple):
    """A stratum's forward runs. Those that ended outside it have no weight."""

    stratum: Stratum
    ends: Tensor
    log_weights: Tensor
    log_mass: float
    error: float  # of `log_mass`


def strata_of(model: BernoulliModel, modes: Modes, seeds: np.random.Generator) -> list[Stratum]:
    rounded = as_kernels_see(model)
    return [
        Stratum(Annealer(model._replace(base_bias=base_bias), seed_from(seeds), rounded), modes, number)
        for number, base_bias in enumerate(modes.base_biases)
    ]


def weighed(strata: list[Stratum], chains: int, steps: int) -> list[Runs]:
    """The runs of each stratum that matters. The strata share the chains."""
    chains = max(chains // len(strata), min(chains, FEWEST_CHAINS))
    found = []
    for stratum in strata:
        ends, log_weights = stratum.annealer.forward(chains, steps, runs=2 * len(strata))
        if stratum.modes is not None:
            log_weights = log_weights.masked_fill(stratum.modes.of(ends) != stratum.number, -math.inf)
        log_ratio, error = log_mean(log_weights)
        found.append(Runs(stratum, ends, log_weights, stratum.annealer.base_log_partition + log_ratio, error))
    largest = max(runs.log_mass for runs in found)
    return [runs for runs in found if runs.log_mass > largest - NEGLIGIBLE]
