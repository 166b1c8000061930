"""Weighs each mode by annealing from a base of its own. From one base for all, every run may end in the same mode."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax
from torch import Tensor

from fastrbm.inference.annealing import Annealer, as_kernels_see, log_mean
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import Modes
from fastrbm.runtime.seeds import seed_from

FEWEST_CHAINS = 32
# A mode whose mass is this many nats below the largest is left out.
NEGLIGIBLE = 10.0
# For the modes' shares: the chains and steps of a first look, and the error that a closer one aims at.
GLANCE, WANTED_ERROR = (16, 50), 0.012
# Its runs are long enough for log-weights of this variance, if there can be so many. More of them find rarer regions.
WANTED_SPREAD, CLOSE_CHAINS, MOST_CLOSE_CHAINS = 0.5, 64, 512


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
    steps: int

    def only(self, chosen: Tensor) -> "Runs":
        """The others lose their weight."""
        return _summed(self.stratum, self.ends, self.log_weights.masked_fill(~chosen, -math.inf), self.steps)

    @property
    def spread(self) -> float:
        """The variance of the log-weights."""
        inside = self.log_weights[self.log_weights > -math.inf]
        return float(inside.var()) if len(inside) > 1 else 0.0

    @property
    def doubt(self) -> float:
        """The variance of `log_mass`. A few runs miss the rare heavy weights, which their spread foretells."""
        return max(self.error**2, math.expm1(min(self.spread, 50)) / len(self.ends))


def strata_of(model: StochasticModel, modes: Modes, seeds: np.random.Generator) -> list[Stratum]:
    rounded = as_kernels_see(model)
    return [
        Stratum(Annealer(model._replace(base_bias=base_bias), seed_from(seeds), rounded), modes, number)
        for number, base_bias in enumerate(modes.base_biases)
    ]


def _summed(stratum: Stratum, ends: Tensor, log_weights: Tensor, steps: int) -> Runs:
    log_ratio, error = log_mean(log_weights)
    log_mass = stratum.annealer.base_log_partition + log_ratio
    return Runs(stratum, ends, log_weights, log_mass, error if math.isfinite(log_mass) else 1.0, steps)


def _runs(stratum: Stratum, chains: int, steps: int, runs: int) -> Runs:
    found = _summed(stratum, *stratum.annealer.forward(chains, steps, runs), steps)
    return found if stratum.modes is None else found.only(stratum.modes.of(found.ends) == stratum.number)


def weighed(strata: list[Stratum], chains: int, steps: int) -> list[Runs]:
    """The runs of each stratum that matters. The strata share the chains."""
    chains = max(chains // len(strata), min(chains, FEWEST_CHAINS))
    found = [_runs(stratum, chains, steps, runs=2 * len(strata)) for stratum in strata]
    largest = max(runs.log_mass for runs in found)
    return [runs for runs in found if runs.log_mass > largest - NEGLIGIBLE]


def glanced_at(strata: list[Stratum]) -> list[Runs]:
    return [_runs(stratum, *GLANCE, runs=len(strata)) for stratum in strata]


def shares_of(found: list[Runs]) -> np.ndarray:
    return softmax(np.nan_to_num([runs.log_mass for runs in found], neginf=-1e30))


def hopeful_shares(found: list[Runs]) -> np.ndarray:
    """How large each share may be, given that short runs miss most of a mode's mass."""
    log_masses = np.nan_to_num([runs.log_mass for runs in found], neginf=-1e30)
    slack = np.array([3 * runs.spread**0.5 for runs in found])
    return np.exp(np.minimum(log_masses + slack - logsumexp(log_masses), 0))


def weighed_closely(strata: list[Stratum], earlier: list[Runs], shares: np.ndarray, chain_sweeps: float) -> list[Runs]:
    """Spends up to `chain_sweeps` on the strata, by their shares and by how hard the `earlier` runs found them."""
    hardness = np.array([runs.spread * runs.steps for runs in earlier])
    needs = np.sqrt(shares * hardness)
    budgets = needs * min(needs.sum() / WANTED_ERROR**2, chain_sweeps / max(needs.sum(), 1e-9))
    chains = (budgets / np.maximum(hardness / WANTED_SPREAD, GLANCE[1])).clip(CLOSE_CHAINS, MOST_CLOSE_CHAINS)
    chains = np.where(shares > math.exp(-NEGLIGIBLE), chains, GLANCE[0])
    steps = np.maximum(budgets / chains, GLANCE[1])
    return [_runs(*sizes, runs=len(strata)) for sizes in zip(strata, map(int, chains), map(int, steps), strict=True)]
