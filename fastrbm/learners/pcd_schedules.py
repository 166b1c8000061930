"""The Bernoulli RBM's settings: what "auto" means, and the rate and beta of each update."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastrbm.data.timeline import Timeline
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import check_choice, check_count, check_number, is_auto
from fastrbm.learners.learner import Settings
from fastrbm_kernels.state import UpdateRule
from fastrbm_kernels.units import BERNOULLI

Schedule = float | Callable[[float], float]
_AUTO_SWEEPS = 5
_AUTO_CHAINS = 128
_FEWEST_ROWS_TO_HOLD_OUT = 30
# With averaging, the rate falls only to this share of its start: the chains need it to keep moving.
_FINAL_RATE = 0.5
# The share of a fit in which it settles, and its first and last rate there as shares of the usual one.
SETTLING_SHARE = 0.15
_SETTLE_FROM = 1 - SETTLING_SHARE
_SETTLING_RATES = (0.2, 0.002)


def _tabulate(name: str, schedule: Callable[[float], float], fractions: np.ndarray, interval: str) -> np.ndarray:
    values = [float(schedule(fraction)) for fraction in fractions.tolist()]
    for extreme in (np.min(values), np.max(values)):
        check_number(f"Every value of the {name} schedule", float(extreme), interval)
    return np.array(values)


@dataclass(frozen=True)
class PcdSchedules(Settings):
    unit_interval = BERNOULLI.in_unit_interval
    takes_missing = True

    n_components: int
    learning_rate: Schedule | str
    beta: Schedule
    n_chains: int | str
    gibbs_steps: int | str
    n_temperatures: int
    jumps: bool | str
    l1: float
    l2: float | str
    centered: bool
    averaging: bool | str
    chain_statistic: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_components", self.n_components)
        for name, interval in (("learning_rate", "(0, inf)"), ("beta", "(0, 1]")):
            if callable(schedule := getattr(self, name)):
                _tabulate(name, schedule, np.arange(64) / 64, "[" + interval[1:])
            else:
                check_number(name, schedule, interval, auto=name == "learning_rate")
        check_count("n_chains", self.n_chains, auto=True)
        check_count("gibbs_steps", self.gibbs_steps, auto=True)
        check_count("n_temperatures", self.n_temperatures)
        check_choice("jumps", self.jumps, ("auto", True, False))
        if self.chains_jump and self.n_temperatures > 1:
            raise ValueError("Tempered chains cannot jump; leave either jumps or n_temperatures at its default.")
        check_number("l1", self.l1, "[0, inf)")
        check_number("l2", self.l2, "[0, inf)", auto=True)
        check_choice("centered", self.centered, (True, False))
        check_choice("averaging", self.averaging, ("auto", True, False))
        check_choice("chain_statistic", self.chain_statistic, ("mean", "sample"))

    @property
    def sweeps(self) -> int:
        """The automatic rate is high, which only well-mixed chains can bear."""
        if is_auto(self.gibbs_steps):
            return _AUTO_SWEEPS if is_auto(self.learning_rate) else 1
        return int(self.gibbs_steps)

    @property
    def averages_parameters(self) -> bool:
        """An average would blur the exact zeros of an L1 prior, and a rate that the user gave means plain PCD."""
        return is_auto(self.learning_rate) and not self.l1 if is_auto(self.averaging) else bool(self.averaging)

    @property
    def chains_jump(self) -> bool:
        return is_auto(self.learning_rate) and self.n_temperatures == 1 if is_auto(self.jumps) else bool(self.jumps)

    @property
    def guards_against_collapse(self) -> bool:
        """A rate that the user gave is never changed."""
        return is_auto(self.learning_rate)

    @property
    def settles(self) -> bool:
        return self.chains_jump and self.averages_parameters

    def damps(self, timeline: Timeline) -> bool:
        return timeline.open_ended and self.settles and is_auto(self.learning_rate)

    def settling(self, fractions: np.ndarray) -> np.ndarray:
        """Which of these updates go on from the averaged parameters, at a rate that falls steeply.

        A mode's log mass is a sum over all columns, so it is far noisier than any weight, and the average blurs it.
        """
        return (fractions >= _SETTLE_FROM) & self.settles

    @property
    def chooses_l2(self) -> bool:
        return is_auto(self.l2) and is_auto(self.learning_rate) and not self.l1

    def update_rule(self, automatic_l2: float) -> UpdateRule:
        return UpdateRule(
            sweeps=self.sweeps if self.n_temperatures == 1 else 1,  # tempering makes the sweeps itself
            l1=float(self.l1),
            l2=automatic_l2 * self.chooses_l2 if is_auto(self.l2) else float(self.l2),
            centered=bool(self.centered),
            sampled_hidden=self.chain_statistic == "sample",
        )

    def chain_count(self, batch_size: int) -> int:
        if is_auto(self.n_chains):
            return max(batch_size, _AUTO_CHAINS if is_auto(self.batch_size) else 16)
        return int(self.n_chains)

    def memory(self, visible: int, hidden: int, batch_size: int) -> dict[str, int]:
        chains = self.chain_count(batch_size) * self.n_temperatures
        of_chains = {f"n_chains x n_temperatures ({chains:,})": 4 * 4 * chains * (visible + hidden)}
        return super().memory(visible, hidden, batch_size) | of_chains

    def auto_batch_size(self, rows: int, stream: bool) -> int:
        return 2 ** int(math.log2(min(max(rows / 4000, 128), 1024)))

    def auto_epochs(self, data: TrainingSet, steps_per_epoch: int) -> int:
        """More rows deserve more updates. Small models need the most, and can afford them."""
        weights = data.visible * data.hidden
        plenty = min(data.rows, 100_000) / 2000
        steps = 15000 * plenty ** (0.55 if plenty > 1 else 0.25) * min(2e4 / weights, 1) ** 0.3
        most_epochs = 1000
        if data.units.squares.stop:  # Gaussian columns narrow slowly
            steps, most_epochs = 1.5 * steps, 3000
        return min(math.ceil(steps / steps_per_epoch), most_epochs if data.rows >= _FEWEST_ROWS_TO_HOLD_OUT else 150)

    def auto_held_fraction(self, data: TrainingSet, epochs: int) -> float:
        """A few passes cannot overfit, and a few rows cannot show it. An alignment's prior does better than a stop."""
        if epochs < 10 or data.rows < _FEWEST_ROWS_TO_HOLD_OUT or (data.is_alignment and self.chooses_l2):
            return 0.0
        return min(0.1, 2000 / data.rows)

    def _auto_rate(self, timeline: Timeline, chains: int) -> float:
        """Lower for wide layers, whose units move together, and for noisy or slowly mixing statistics.

        Higher for large data sets: it is small ones that make the sharp modes which trap chains.
        """
        plenty = min(max(timeline.batch_size * timeline.steps_per_epoch / 2000, 1) ** 0.125, 1.5)
        narrowness = min(24 / int(self.n_components), 1) ** 0.25
        quiet = (min(timeline.batch_size, chains, _AUTO_CHAINS) / _AUTO_CHAINS) ** 0.5
        beta = 1.0 if callable(self.beta) else self.beta
        mixing = (min(self.sweeps, _AUTO_SWEEPS) / _AUTO_SWEEPS * beta) ** 0.5
        return 0.5 * plenty * narrowness * quiet * mixing * (1 if self.centered else 0.5)

    def rates_and_betas(self, timeline: Timeline, chains: int, fractions: np.ndarray, steps_done: int) -> np.ndarray:
        """Two rows of float32, with a column for each update from `steps_done` on."""
        rate, beta = self.learning_rate, self.beta
        steps = steps_done + np.arange(len(fractions))
        if callable(rate):
            rates = _tabulate("learning_rate", rate, fractions, "[0, inf)")
        elif isinstance(rate, str) and timeline.open_ended:  # with no end to decay towards, it falls with age
            rates = (
                self._auto_rate(timeline, chains) * (1 + steps / (4000 if self.averages_parameters else 200)) ** -0.5
            )
        else:
            start = self._auto_rate(timeline, chains) if isinstance(rate, str) else rate
            rates = start * (1 - fractions * (1 - _FINAL_RATE * self.averages_parameters))
        if self.settles:
            slowing = np.exp(np.interp(fractions, (_SETTLE_FROM, 1), np.log(_SETTLING_RATES)))
            rates = np.where(self.settling(fractions), rates * slowing, rates)
        betas = _tabulate("beta", beta, fractions, "[0, 1]") if callable(beta) else np.full(len(steps), beta)
        return np.stack([rates, np.where(steps == 0, 1, betas)]).astype(np.float32)
