"""How a Bernoulli RBM trains: its defaults, its schedules and its persistent chains."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrbm import edits, ops
from fastrbm.adaptive_model import merged, random_weight
from fastrbm.data.checks import cosines
from fastrbm.data.feed import Segment
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import Source
from fastrbm.devices import upload
from fastrbm.errors import check_choice, check_count, check_number, is_auto
from fastrbm.likelihood import pseudo_likelihood
from fastrbm.ops.checks import check_chains, check_state
from fastrbm.rbm import RBM
from fastrbm.sampling import Sampler
from fastrbm.sweeps import checked_sweeps_job
from fastrbm.tempering import Exchange
from fastrbm.training import averaging
from fastrbm.training.course import EXCHANGE, START, Course
from fastrbm.training.job import Job
from fastrbm.training.loop import Advance
from fastrbm.training.ranks import Ranks
from fastrbm.training.routes import STEPS_ROUTE, TEMPERING_ROUTE, Routes
from fastrbm_kernels.job import updates_job
from fastrbm_kernels.state import Parameters, UpdateRule, WeightedState

Schedule = float | Callable[[float], float]
_AUTO_SWEEPS, _AUTO_CHAINS = 5, 128
_FEWEST_ROWS_TO_HOLD_OUT = 30
# With averaging, the rate falls only to this share of its start: the chains need it to keep moving.
FINAL_RATE = 0.5
LIVE = "live."
_CHAIN_AVERAGES = ("weight_average", "visible_average", "hidden_average")


def _tabulate(name: str, schedule: Callable[[float], float], fractions: np.ndarray, interval: str) -> np.ndarray:
    values = [float(schedule(fraction)) for fraction in fractions.tolist()]
    for extreme in (np.min(values), np.max(values)):
        check_number(f"Every value of the {name} schedule", float(extreme), interval)
    return np.array(values)


def base_bias(moments: Tensor) -> Tensor:
    """The logits of the smoothed column means."""
    mean, _, rows = moments
    return ((mean.clamp(0, 1) * rows + 0.5) / (rows + 1)).logit().float()


class WeightedModel(RBM):
    learning_rate: Schedule | str
    beta: Schedule
    n_chains: int | str
    gibbs_steps: int | str
    n_temperatures: int
    l1: float
    l2: float
    centered: bool
    averaging: bool | str
    chain_statistic: str

    _unit_interval = True
    _kept = Parameters._fields
    _divergence_cure = "Lower learning_rate or leave it at 'auto', and raise beta or gibbs_steps."

    def _check_settings(self) -> None:
        super()._check_settings()
        for name, interval in (("learning_rate", "(0, inf)"), ("beta", "(0, 1]")):
            if callable(schedule := getattr(self, name)):
                _tabulate(name, schedule, np.arange(64) / 64, "[" + interval[1:])
            else:
                check_number(name, schedule, interval, auto=name == "learning_rate")
        check_count("n_chains", self.n_chains, auto=True)
        check_count("gibbs_steps", self.gibbs_steps, auto=True)
        check_count("n_temperatures", self.n_temperatures)
        check_number("l1", self.l1, "[0, inf)")
        check_number("l2", self.l2, "[0, inf)")
        check_choice("centered", self.centered, (True, False))
        check_choice("averaging", self.averaging, ("auto", True, False))
        check_choice("chain_statistic", self.chain_statistic, ("mean", "sample"))

    def _slopes(self, hidden: bool) -> None:
        return None

    @property
    def _sweeps(self) -> int:
        """The automatic rate is high, which only well-mixed chains can bear."""
        if is_auto(self.gibbs_steps):
            return _AUTO_SWEEPS if is_auto(self.learning_rate) else 1
        return int(self.gibbs_steps)

    @property
    def _products(self) -> int:
        return 3 + 2 * self._sweeps * self.n_temperatures

    def _chain_count(self, batch_size: int) -> int:
        if is_auto(self.n_chains):
            return max(batch_size, _AUTO_CHAINS if is_auto(self.batch_size) else 16)
        return int(self.n_chains)

    def _rows_in_flight(self, batch_size: int) -> int:
        return max(batch_size, len(self._tensors["chains"]))

    def _memory(self, sources: list[Source], batch_size: int) -> dict[str, int]:
        chains = self._chain_count(batch_size) * self.n_temperatures
        size = 4 * 4 * chains * (sources[0].width + self.n_components)
        return {**super()._memory(sources, batch_size), f"n_chains x n_temperatures ({chains:,})": size}

    def _auto_batch_size(self, rows: int, stream: bool) -> int:
        return 2 ** int(math.log2(min(max(rows / 4000, 128), 1024)))

    def _auto_epochs(self, job: Job, steps_per_epoch: int) -> int:
        """More rows deserve more updates. Small models need the most, and can afford them."""
        weights = job.sources[0].width * self.n_components
        steps = 15000 * (min(job.rows, 100_000) / 2000) ** 0.25 * min(2e4 / weights, 1) ** 0.3
        return min(math.ceil(steps / steps_per_epoch), 1000 if job.rows >= _FEWEST_ROWS_TO_HOLD_OUT else 150)

    def _auto_held_fraction(self, rows: int, epochs: int) -> float:
        """A few passes cannot overfit, and a few rows cannot show it."""
        return min(0.1, 2000 / rows) if epochs >= 10 and rows >= _FEWEST_ROWS_TO_HOLD_OUT else 0.0

    def _auto_rate(self, course: Course) -> float:
        """Lower for wide layers, whose units move together, and for noisy or slowly mixing statistics.

        Higher for large data sets: it is small ones that make the sharp modes which trap chains.
        """
        plenty = min(max(course.batch_size * course.steps_per_epoch / 2000, 1) ** 0.125, 1.5)
        rows = min(course.batch_size, len(self._tensors["chains"]), _AUTO_CHAINS)
        width, beta = self._tensors["weight"].shape[1], 1.0 if callable(self.beta) else self.beta
        noise, mixing = (rows / _AUTO_CHAINS) ** 0.5, (min(self._sweeps, _AUTO_SWEEPS) / _AUTO_SWEEPS * beta) ** 0.5
        return 0.5 * plenty * min(24 / width, 1) ** 0.25 * noise * mixing * (1 if self.centered else 0.5)

    def _start(self, job: Job, course: Course) -> tuple[dict[str, Tensor], dict[str, Any]]:
        visible, hidden, tensors = job.sources[0].width, self.n_components, dict[str, Tensor]()
        # A few units that start alike all chase the data's first principal component, so they start further apart.
        deviation = min(max(1 / (visible**0.5 + hidden**0.5), 3 / hidden), 4 / visible**0.5, 0.15)
        weight = random_weight(visible, hidden, deviation, course.seed, job.device)
        mean = merged(tensors, "moments", job.summaries[0])[0].float()
        # Offsets that leave the visible units at their base rates and the hidden ones at a half.
        biases = base_bias(tensors["moments"]) - weight.sum(1) / 2, -(weight * mean[:, None]).sum(0)
        return {**tensors, **self._fresh_state(Parameters(weight, *biases), mean, course)}, {}

    def _fresh_state(self, parameters: Parameters, mean: Tensor, course: Course) -> dict[str, Tensor]:
        state = ops.weighted_state(parameters, mean, self._chain_count(course.batch_size), course.seed)
        coins = np.random.default_rng((course.seed, START, 1)).integers(2, size=state.chains.shape, dtype=bool)
        state.chains.copy_(torch.from_numpy(coins))
        return state._asdict()

    def _take_up(self, job: Job, course: Course) -> None:
        parameters, tensors = self._parameters(), self._tensors
        tensors["data_mean"] = merged(tensors, "moments", job.summaries[0])[0].float()
        if not edits.surely_unedited(parameters) and self._signature() != self._facts.get("signature"):
            self._restart_from_kept()
        if "chains" not in tensors:
            tensors.update(self._fresh_state(parameters, tensors["data_mean"], course))
            tensors["chains"] = self._sampler(course.seed).sweep(
                self._starting_points(len(tensors["chains"]), course.seed), 1
            )
        elif not is_auto(self.n_chains) and self.n_chains != len(tensors["chains"]):
            places = np.arange(int(self.n_chains)) % len(tensors["chains"])
            tensors["chains"] = tensors["chains"][upload(places, job.device)]

    def _sampler(self, seed: int, repeats: int = 1) -> Sampler:
        return Sampler(self._parameters(), seed, self.precision, repeats)

    def _starting_points(self, count: int, seed: int) -> Tensor:
        """Visible states near the model's distribution."""
        raise NotImplementedError

    def _schedules(self, fractions: np.ndarray, steps_done: int) -> np.ndarray:
        assert self._course is not None
        course, rate, beta = self._course, self.learning_rate, self.beta
        steps = steps_done + np.arange(len(fractions))
        if callable(rate):
            rates = _tabulate("learning_rate", rate, fractions, "[0, inf)")
        elif isinstance(rate, str) and course.open_ended:  # with no end to decay towards, it falls with age
            rates = self._auto_rate(course) * (1 + steps / (4000 if self._averages else 200)) ** -0.5
        else:
            start = self._auto_rate(course) if isinstance(rate, str) else rate
            rates = start * (1 - fractions * (1 - FINAL_RATE * self._averages))
        betas = _tabulate("beta", beta, fractions, "[0, 1]") if callable(beta) else np.full(len(steps), beta)
        return np.stack([rates, np.where(steps == 0, 1, betas)]).astype(np.float32)

    @property
    def _averages(self) -> bool:
        """An average would blur the exact zeros of an L1 prior, and a rate that the user gave means plain PCD."""
        return is_auto(self.learning_rate) and not self.l1 if is_auto(self.averaging) else bool(self.averaging)

    def _live_names(self) -> list[str]:
        """What the updates change. With averaging, the model's own parameters are the average of these."""
        return [LIVE + name if LIVE + name in self._tensors else name for name in self._kept]

    def _state(self, share: slice) -> WeightedState:
        state = WeightedState._make(self._tensors[name] for name in (*self._live_names(), *WeightedState._fields[3:]))
        return state._replace(chains=state.chains[share])

    def _start_steps(self) -> list[str]:
        if not self._averages:
            self._restart_from_kept()
        elif LIVE + "weight" not in self._tensors:
            self._tensors.update({LIVE + name: self._tensors[name].clone() for name in self._kept})
        names = {*self._kept, *self._live_names(), "chains", "rng"}
        if self.n_temperatures > 1:
            names.add("ladder")
        if self.beta != 1:  # otherwise the next update replaces them, so they need no copy
            names.update(_CHAIN_AVERAGES)
        return sorted(names)

    def _go_back_to(self, last_good: dict[str, Tensor]) -> None:
        super()._go_back_to(last_good)
        for name in _CHAIN_AVERAGES:
            self._tensors[name].nan_to_num_()  # even with no weight, a NaN would spoil the next average

    def _restart_from_kept(self) -> None:
        for name in self._kept:
            self._tensors.pop(LIVE + name, None)

    def _signature(self) -> float:
        """Shows whether a user has edited the parameters since training left them."""
        weight, visible_bias, hidden_bias = (self._tensors[name] for name in self._kept)
        mixed = weight @ cosines(weight.shape[1], weight.dtype, weight.device)
        values = torch.cat([mixed, visible_bias, hidden_bias]).double()
        return float(values @ cosines(len(values), values.dtype, values.device))

    def _export(self) -> None:
        self._facts["signature"] = self._signature()

    def _prepare(self, job: Job, course: Course, routes: Routes) -> Advance:
        ranks = job.ranks
        chain_count = len(self._tensors["chains"])
        share = ranks.share_of_chains(chain_count)
        rule = UpdateRule(
            sweeps=self._sweeps if self.n_temperatures == 1 else 1,
            l1=float(self.l1),
            l2=float(self.l2),
            centered=bool(self.centered),
            sampled_hidden=self.chain_statistic == "sample",
        )
        whole = self._state(slice(None))
        check_state(WeightedState, whole)
        check_chains(whole.chains, whole.rng, self._sweeps, first_chain=0, weight=whole.weight, shared=False)
        work = updates_job(
            whole.weight,
            data_type=job.delivered_types[0],
            chain_type=whole.chains.dtype,
            rows=job.most_rows_a_rank(course),
            chains=ranks.most_chains_a_rank(chain_count),
            rule=rule,
            highest=self.precision == "highest",
            distributed=ranks.size > 1,
        )
        run_updates = routes.choose(STEPS_ROUTE, work, job.planned_steps(course))
        temper = self._prepare_tempering(ranks, course, routes) if self.n_temperatures > 1 else None

        def advance(segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
            state = self._state(share)
            rates, betas = upload(self._schedules(fractions, steps_done), job.device)
            last = steps_done + segment.steps
            looks = {}
            if self._averages:
                looks = dict(averaging.stretches(steps_done, last, course.first_step, course.last_step))
            stops = range(steps_done + 1, last + 1) if temper else looks or [last]
            rows = Batching(len(segment.order), segment.steps)
            applied = []
            for first, stop in pairwise([0, *(step - steps_done for step in stops)]):
                if temper:
                    temper(state, steps_done + first)
                order = segment.order[rows.start(first) : rows.start(stop)]
                schedules = rates[first:stop], betas[first:stop]
                applied.append(
                    run_updates(segment.data[0], order, *schedules, state, rule, share.start, ranks.all_reduce)
                )
                if look := looks.get(steps_done + stop):
                    for name in self._kept:
                        self._tensors[name].lerp_(getattr(state, name), look)
            return torch.where(torch.cat(applied), rates, torch.nan)[:, None]

        return advance

    def _prepare_tempering(self, ranks: Ranks, course: Course, routes: Routes) -> Callable[[WeightedState, int], None]:
        """A function that replaces this rank's chains by the coldest rung of their ladders, at a given step."""
        tensors = self._tensors
        chain_count = len(tensors["chains"])
        share = ranks.share_of_chains(chain_count)
        work = checked_sweeps_job(
            self._parameters(),
            chains=ranks.most_chains_a_rank(chain_count) * self.n_temperatures,
            dtype=tensors["chains"].dtype,
            precision=self.precision,
            tempered=True,
        )
        operation = routes.choose(TEMPERING_ROUTE, work, planned_steps=None)
        shape = (chain_count, self.n_temperatures)
        if "ladder" not in tensors or tensors["ladder"].shape[:2] != shape:
            visible = self._sampler(course.seed).visible_from(tensors["chains"])
            tensors["ladder"] = visible[:, None].repeat(1, self.n_temperatures, 1)
        base = base_bias(tensors["moments"])
        exchange = Exchange(operation, tensors["ladder"][share], base, self._sweeps, first_chain=share.start)

        def temper(state: WeightedState, step: int) -> None:
            if not len(state.chains):  # the draw number must keep up with the other ranks'
                state.rng[1] += 2 * self._sweeps
                return
            noise = 1 - np.random.default_rng((course.seed, EXCHANGE, step)).random(shape)[share]
            live = Parameters(state.weight, state.visible_bias, state.hidden_bias)
            state.chains.copy_(exchange.round(live, state.rng, turn=step, noise=noise))

        return temper

    def _join_chains(self, ranks: Ranks) -> None:
        for name in ("chains", "ladder") if ranks.size > 1 else ():
            if name in self._tensors:
                share, own = (
                    ranks.share_of_chains(len(self._tensors[name])),
                    torch.zeros_like(self._tensors[name], dtype=torch.uint8),
                )
                own[share] = self._tensors[name][share]
                self._tensors[name].copy_(ranks.max(own))

    def _epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        return {"step_size": float(log_means[0])}

    def _figures(self, job: Job, course: Course, training_score: float | None) -> dict[str, float]:
        rows = self._scored_rows(job, course)
        score = float(self._row_scores(rows, job.rows).mean()) if training_score is None else training_score
        return {"error": float(self._squared_errors(rows[0]).mean()), "pseudo_likelihood": score}

    @staticmethod
    def _binarised(rows: Tensor) -> Tensor:
        """Values between 0 and 1 are probabilities. An evenly spread, fixed sequence draws from them."""
        down, across = (
            torch.arange(count, device=rows.device) * step % 1
            for count, step in zip(rows.shape, (0.618034, 0.754878), strict=True)
        )
        return (down[:, None] + across).frac_().lt_(rows)

    def _row_scores(self, rows: list[Tensor], training_rows: int) -> Tensor:
        flips = min(max(training_rows // 4, 2**18 // self.n_components, 2048), 16384)  # each costs a pass over H
        units = max(flips // len(rows[0]), 1)
        return pseudo_likelihood(self._binarised(rows[0]), self._parameters(rows[0]), units)

    def _idle_units(self, rows: Tensor) -> list[int]:
        """Saturated: on for every row, or off for every row."""
        low, high = torch.aminmax(self._up(rows), dim=0)
        return ((low > 0.99) | (high < 0.01)).nonzero()[:, 0].tolist() if len(rows) >= 16 else []

    def _worse_than_mean(self, job: Job, probe: list[Tensor]) -> bool:
        visible, (weight, _, hidden_bias) = self._binarised(probe[0][:256]), self._parameters()
        independent = Parameters(torch.zeros_like(weight[:, :1]), base_bias(self._tensors["moments"]), hidden_bias[:1])
        score, of_the_mean = (float(pseudo_likelihood(visible, p, 8).mean()) for p in (self._parameters(), independent))
        return not score >= 1.02 * of_the_mean
