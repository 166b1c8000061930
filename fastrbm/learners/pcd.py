"""The Bernoulli RBM's learner: persistent contrastive divergence, with a weighted average of the chains' statistics."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.data.checks import cosines
from fastrbm.data.feed import Segment
from fastrbm.data.shuffle import Batching
from fastrbm.errors import is_auto
from fastrbm.inference.layer import Layer
from fastrbm.inference.likelihood import pseudo_likelihood
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.inference.sweeps import checked_sweeps_job
from fastrbm.inference.tempering import Exchange
from fastrbm.learners import averaging
from fastrbm.learners.learner import Learner, Run, Stepper, random_weight, same_shapes
from fastrbm.learners.moments import Moments, merged
from fastrbm.learners.pcd_schedules import PcdSchedules
from fastrbm.ops.checks import check_chains, check_state
from fastrbm.runtime import edits
from fastrbm.runtime.devices import upload
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels.job import updates_job
from fastrbm_kernels.state import Parameters, WeightedState
from fastrbm_kernels.units import BERNOULLI


class Chains(NamedTuple):
    """The persistent chains, with what the updates keep beside them."""

    hidden: Tensor  # (chains, hidden), bool
    rng: Tensor
    statistics: Parameters  # their beta-weighted average, in the parameters' shapes
    data_mean: Tensor


def _base_bias(moments: Moments) -> Tensor:
    return BERNOULLI.bias_for(moments.mean, moments.rows).float()


def _new_chains(hidden: Tensor, parameters: Parameters, moments: Moments, seed: int) -> Chains:
    statistics = Parameters._make(map(torch.zeros_like, parameters))
    return Chains(hidden, ops.random_state(seed, hidden.device), statistics, data_mean=moments.mean.float())


@dataclass(frozen=True)
class PcdSettings(PcdSchedules):
    def new_learner(self, run: Run) -> "PcdLearner":
        visible, hidden, seed = run.data.visible, run.data.hidden, run.timeline.seed
        # A few units that start alike all chase the data's first principal component, so they start further apart.
        deviation = min(max(1 / (visible**0.5 + hidden**0.5), 3 / hidden), 4 / visible**0.5, 0.15)
        weight = random_weight(run, deviation)
        moments = merged(None, run.data.summaries[0])
        # These leave the visible units at their base rates and the hidden ones at a half.
        visible_bias = _base_bias(moments) - weight.sum(1) / 2
        hidden_bias = -(weight * moments.mean.float()[:, None]).sum(0)
        parameters = Parameters(weight, visible_bias, hidden_bias)

        shape = (self.chain_count(run.timeline.batch_size), hidden)
        coins = upload(generator(seed, Purpose.START, 1).integers(2, size=shape, dtype=bool), weight.device)
        learner = PcdLearner(parameters, moments=moments, chains=_new_chains(coins, parameters, moments, seed))
        learner.publish()
        return learner

    def learner_with(self, parameters: Parameters) -> "PcdLearner":
        return PcdLearner(parameters)


@dataclass(eq=False, kw_only=True)
class PcdLearner(Learner):
    divergence_cure = "Lower learning_rate or leave it at 'auto', and raise beta or gibbs_steps."

    moments: Moments | None = None
    chains: Chains | None = None
    unaveraged: Parameters | None = None  # with averaging, what the updates change; `parameters` is their average
    ladders: Tensor | None = None  # with tempering: (chains, temperatures, visible)
    tempering_route: str | None = None
    signature: float | None = None  # of the parameters as training left them, to show a user's edit
    earlier_draws: int = 0  # unseeded sampling calls that its file counted, after which their sequence goes on

    @property
    def layer(self) -> Layer:
        return Layer(self.parameters, BERNOULLI, BERNOULLI)

    def model(self, precision: str, trained: bool = False) -> BernoulliModel:
        """Chains that have not been `trained` are coin flips, which say nothing of the model."""
        base_bias = None if self.moments is None else _base_bias(self.moments)
        chains = self.chains.hidden if trained and self.chains is not None else None
        return BernoulliModel(self.parameters, precision, base_bias, chains)

    def assign(self, parameters: Parameters) -> "PcdLearner":
        return (
            replace(self, parameters=parameters) if same_shapes(parameters, self.parameters) else PcdLearner(parameters)
        )

    def was_edited(self, tolerance: float = 0.0) -> bool:
        if edits.surely_unedited(self.parameters):
            return False
        if self.signature is None:
            return True
        return not abs(self._signature() - self.signature) <= tolerance * float(self.parameters.weight.norm())

    def continue_with(self, settings: PcdSettings, run: Run) -> None:
        self.moments = merged(self.moments, run.data.summaries[0])
        if self.was_edited():
            self.unaveraged = None
        if self.chains is None:
            seed = run.timeline.seed
            model = self.model(settings.precision)
            visible = starting_points(model, settings.chain_count(run.timeline.batch_size), seed)
            self.chains = _new_chains(Sampler(model, seed).sweep(visible, 1), self.parameters, self.moments, seed)
            return
        hidden = self.chains.hidden
        if not is_auto(settings.n_chains) and settings.n_chains != len(hidden):
            hidden = hidden[upload(np.arange(int(settings.n_chains)) % len(hidden), hidden.device)]
        self.chains = self.chains._replace(hidden=hidden, data_mean=self.moments.mean.float())

    def stepper(self, settings: PcdSettings, run: Run) -> Stepper:
        return _PcdStepper(self, settings, run)

    def _signature(self) -> float:
        weight, visible_bias, hidden_bias = self.parameters
        mixed = weight @ cosines(weight.shape[1], weight.dtype, weight.device)
        values = torch.cat([mixed, visible_bias, hidden_bias]).double()
        return float(values @ cosines(len(values), values.dtype, values.device))

    def publish(self) -> None:
        self.signature = self._signature()

    def model_tensors(self) -> list[Tensor]:
        return list(self.parameters)

    def restore(self, model_tensors: list[Tensor]) -> None:
        super().restore(model_tensors)
        self.unaveraged = None

    def row_scores(self, rows: list[Tensor], training_rows: int) -> Tensor:
        hidden = self.parameters.weight.shape[1]
        flips = min(max(training_rows // 4, 2**18 // hidden, 2048), 16384)  # each costs a pass over the hidden units
        return pseudo_likelihood(BERNOULLI.encode(rows[0]), self.parameters, most_units=max(flips // len(rows[0]), 1))

    def figures(self, run: Run, training_score: float | None) -> dict[str, float]:
        rows = run.data.scored_rows(run.timeline)
        if training_score is None:
            training_score = float(self.row_scores(rows, run.data.rows).mean())
        return {"error": float(self.layer.squared_errors(rows[0]).mean()), "pseudo_likelihood": training_score}

    def is_worse_than_the_mean(self, run: Run) -> bool:
        assert self.moments is not None
        visible = BERNOULLI.encode(run.data.probe(run.timeline)[0][:256])
        weight, _, hidden_bias = self.parameters
        independent = Parameters(torch.zeros_like(weight[:, :1]), _base_bias(self.moments), hidden_bias[:1])
        score = float(pseudo_likelihood(visible, self.parameters, most_units=8).mean())
        return not score >= 1.02 * float(pseudo_likelihood(visible, independent, most_units=8).mean())


class _PcdStepper(Stepper):
    def __init__(self, learner: PcdLearner, settings: PcdSettings, run: Run) -> None:
        assert learner.chains is not None
        self.learner = learner
        self.chains = learner.chains
        self.settings = settings
        self.timeline = run.timeline
        self.ranks = run.data.ranks
        self.rule = settings.update_rule
        chain_count = len(self.chains.hidden)
        self.share = self.ranks.share_of_chains(chain_count)

        whole = self._state(slice(None))
        check_state(WeightedState, whole)
        check_chains(whole.chains, whole.rng, settings.sweeps, first_chain=0, weight=whole.weight, shared=False)
        job = updates_job(
            whole.weight,
            data_type=run.data.delivered_types[0],
            chain_type=whole.chains.dtype,
            rows=run.data.most_rows_a_rank(run.timeline),
            chains=self.ranks.most_chains_a_rank(chain_count),
            rule=self.rule,
            highest=settings.precision == "highest",
            distributed=self.ranks.size > 1,
        )
        learner.route, self.update = run.choose_route(job, learner.route, run.data.planned_steps(run.timeline))
        self.exchange = self._exchange(run) if settings.n_temperatures > 1 else None
        self.products = 3 + 2 * settings.sweeps * settings.n_temperatures
        self.rows = max(run.timeline.batch_size, chain_count)

    def _exchange(self, run: Run) -> Exchange:
        learner, hidden, rungs = self.learner, self.chains.hidden, self.settings.n_temperatures
        model = learner.model(self.settings.precision)
        own_states = self.ranks.most_chains_a_rank(len(hidden)) * rungs
        job = checked_sweeps_job(model.parameters, own_states, hidden.dtype, model.precision, tempered=True)
        learner.tempering_route, operation = run.choose_route(job, learner.tempering_route, planned_steps=None)
        if learner.ladders is None or learner.ladders.shape[:2] != (len(hidden), rungs):
            visible = Sampler(model, run.timeline.seed).visible_from(hidden)
            learner.ladders = visible[:, None].repeat(1, rungs, 1)
        assert model.base_bias is not None
        ladders = learner.ladders[self.share]
        return Exchange(operation, ladders, model.base_bias, self.settings.sweeps, first_chain=self.share.start)

    @property
    def _moving(self) -> Parameters:
        return self.learner.unaveraged or self.learner.parameters

    def _state(self, share: slice) -> WeightedState:
        chains = self.chains
        return WeightedState._make(
            [*self._moving, *chains.statistics, chains.data_mean, chains.hidden[share], chains.rng]
        )

    def before_steps(self) -> list[Tensor]:
        learner = self.learner
        if not self.settings.averages_parameters:
            learner.unaveraged = None
        elif learner.unaveraged is None:  # the average starts, or starts again, from the model
            learner.unaveraged = Parameters._make(tensor.clone() for tensor in learner.parameters)
        tensors = [*learner.parameters, *(learner.unaveraged or ()), self.chains.hidden, self.chains.rng]
        if self.exchange is not None and learner.ladders is not None:
            tensors.append(learner.ladders)
        if self.settings.beta != 1:  # otherwise the next update replaces them, so they need no copy
            tensors += self.chains.statistics
        return tensors

    def after_going_back(self) -> None:
        for statistic in self.chains.statistics:
            statistic.nan_to_num_()  # even with no weight, a NaN would spoil the next average

    def _temper(self, exchange: Exchange, state: WeightedState, step: int) -> None:
        """Replaces this rank's chains by the coldest rung of their ladders."""
        if not len(state.chains):  # the draw number must keep up with the other ranks'
            state.rng[1] += 2 * self.settings.sweeps
            return
        shape = (len(self.chains.hidden), self.settings.n_temperatures)
        noise = 1 - generator(self.timeline.seed, Purpose.EXCHANGE, step).random(shape)[self.share]
        state.chains.copy_(exchange.round(self._moving, state.rng, turn=step, noise=noise))

    def advance(self, segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
        """One launch for each stretch between looks of the average, or with tempering one for each update."""
        state = self._state(self.share)
        schedules = self.settings.rates_and_betas(self.timeline, len(self.chains.hidden), fractions, steps_done)
        rates, betas = upload(schedules, segment.order.device)
        last = steps_done + segment.steps
        looks = {}
        if self.settings.averages_parameters:
            looks = dict(averaging.stretches(steps_done, last, self.timeline.first_step, self.timeline.last_step))
        stops = range(steps_done + 1, last + 1) if self.exchange else looks or [last]
        batching = Batching(len(segment.order), segment.steps)
        applied = []
        for first, stop in pairwise([0, *(step - steps_done for step in stops)]):
            if self.exchange:
                self._temper(self.exchange, state, steps_done + first)
            order = segment.order[batching.start(first) : batching.start(stop)]
            applied.append(
                self.update(
                    segment.data[0],
                    order,
                    rates[first:stop],
                    betas[first:stop],
                    state,
                    self.rule,
                    self.share.start,
                    self.ranks.all_reduce,
                )
            )
            if share_of_average := looks.get(steps_done + stop):
                for average, latest in zip(self.learner.parameters, self._moving, strict=True):
                    average.lerp_(latest, share_of_average)
        return torch.where(torch.cat(applied), rates, torch.nan)[:, None]

    def epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        return {"step_size": float(log_means[0])}

    def join_ranks(self) -> None:
        for states in (self.chains.hidden, self.learner.ladders):
            if states is not None and self.ranks.size > 1:
                share = self.ranks.share_of_chains(len(states))
                own = torch.zeros_like(states, dtype=torch.uint8)
                own[share] = states[share]
                states.copy_(self.ranks.max(own))
