"""Takes updates from persistent chains, with the jumps, exchanges, averages and checks between their launches."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.feed import Segment
from fastrbm.data.shuffle import Batching
from fastrbm.errors import is_auto
from fastrbm.inference.sampling import Sampler
from fastrbm.inference.sweeps import checked_sweeps_job
from fastrbm.inference.tempering import Exchange
from fastrbm.learners.balancing import balanced, worth_balancing
from fastrbm.learners.collapse import Guard
from fastrbm.learners.damping import Damper
from fastrbm.learners.learner import Run, Stepper
from fastrbm.learners.pcd_launches import DAMP_EVERY, JUMP_EVERY, launches
from fastrbm.learners.pcd_schedules import SETTLING_SHARE, PcdSchedules
from fastrbm.ops.checks import check_chains, check_state
from fastrbm.runtime.devices import upload
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels.job import jumps_job, updates_job
from fastrbm_kernels.state import Parameters, UpdateRule, WeightedState

if TYPE_CHECKING:
    from fastrbm.learners.pcd import PcdLearner

# A jump is proposed from so many training rows, and so many of the model's own states.
ANCHORS, SCOUTS = 128, 64
# With this share of jumps accepted, the chains follow the modes' shares.
GOOD_ACCEPTANCE = 0.2
# The automatic prior is never narrower than a normal distribution with this variance.
_LEAST_PRIOR_VARIANCE = 0.1
_PRIOR_MARGIN = 2.5
# An alignment always has more weights than it can fix, so it has a prior from the start, as for at least so many rows.
_ALIGNMENT_PRIOR_VARIANCE, _FEWEST_SEQUENCES = 0.2, 200
# The automatic rate suits Gaussian columns whose correlation matrix has up to this norm.
_MOST_STIFFNESS = 6.0
# The multiples of this, less their whole parts, are spread evenly whichever of them are taken.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class PcdStepper(Stepper):
    def __init__(self, learner: "PcdLearner", settings: PcdSchedules, run: Run) -> None:
        assert learner.chains is not None
        self.learner = learner
        self.chains = learner.chains
        self.settings = settings
        self.timeline = run.timeline
        self.data = run.data
        self.ranks = run.data.ranks
        if run.data.is_alignment and settings.chooses_l2 and learner.moments is not None:
            sequences = max(float(learner.moments.rows.max()), _FEWEST_SEQUENCES)
            self.timeline.automatic_l2 = 1 / (_ALIGNMENT_PRIOR_VARIANCE * sequences)
        self.damper: Damper | None = None  # of the updates under way
        self.checked_queued_steps = False  # whether the guard has seen steps that may yet be taken back
        chain_count = len(self.chains.hidden)
        self.share = self.ranks.share_of_chains(chain_count)

        whole = self._state(self._moving, slice(None))
        check_state(WeightedState, whole)
        check_chains(whole.chains, whole.rng, settings.sweeps, first_chain=0, weight=whole.weight, shared=False)
        job = updates_job(
            whole.weight,
            data_type=run.data.delivered_types[0],
            chain_type=whole.chains.dtype,
            rows=run.data.most_rows_a_rank(run.timeline),
            chains=self.ranks.most_chains_a_rank(chain_count),
            rule=settings.update_rule(automatic_l2=1.0),  # which may come on at any check
            highest=settings.precision == "highest",
            distributed=self.ranks.size > 1,
            units=learner.units,
            fills=run.data.has_missing,
        )
        self.products = job._replace(rule=UpdateRule(settings.sweeps * settings.n_temperatures)).products
        updates = run.data.planned_steps(run.timeline)
        learner.route, self.update = run.choose_route(job, learner.route, updates)
        if settings.chains_jump:
            job = jumps_job(
                whole.weight, torch.float32, ANCHORS + SCOUTS, chain_count, job.highest, units=learner.units
            )
            jumps = updates and updates // JUMP_EVERY
            learner.jump_route, self.offer_jumps = run.choose_route(job, learner.jump_route, jumps)
        self.exchange = self._exchange(run) if settings.n_temperatures > 1 else None
        self.settling_share = SETTLING_SHARE * settings.settles
        self.gaussian_slowdown = self._gaussian_slowdown()
        self.rows = max(run.timeline.batch_size, chain_count)

    def _gaussian_slowdown(self) -> Tensor | None:
        """Gaussian columns that move together make a stiff direction, along which nothing bounds an overshoot."""
        gaussian = self.learner.units.squares.start
        if not (gaussian and is_auto(self.settings.learning_rate)):
            return None
        rows = self.data.probe(self.timeline)[0][:256, :gaussian]
        stiffness = torch.linalg.matrix_norm(rows @ rows.T) / len(rows)
        return (_MOST_STIFFNESS / stiffness).clamp(max=1) ** 0.75

    def _exchange(self, run: Run) -> Exchange:
        learner, hidden, rungs = self.learner, self.chains.hidden, self.settings.n_temperatures
        model = learner.model(self.settings.precision)
        own_states = self.ranks.most_chains_a_rank(len(hidden)) * rungs
        job = checked_sweeps_job(
            model.parameters, own_states, model.units.state_type, model.precision, tempered=True, units=model.units
        )
        learner.tempering_route, operation = run.choose_route(job, learner.tempering_route, planned_steps=None)
        if learner.ladders is None or learner.ladders.shape[:2] != (len(hidden), rungs):
            visible = Sampler(model, run.timeline.seed).visible_from(hidden)
            learner.ladders = visible[:, None].repeat(1, rungs, 1)
        assert model.base_bias is not None
        ladders = learner.ladders[self.share]
        return Exchange(operation, ladders, model.base_bias, self.settings.sweeps, first_chain=self.share.start)

    @property
    def rule(self) -> UpdateRule:
        return self.settings.update_rule(self.timeline.automatic_l2)

    @property
    def _moving(self) -> Parameters:
        return self.learner.unaveraged or self.learner.parameters

    def _state(self, parameters: Parameters, share: slice) -> WeightedState:
        chains = self.chains
        return WeightedState._make(
            [*parameters, *chains.statistics, chains.data_mean, chains.hidden[share], chains.rng]
        )

    def before_steps(self) -> list[Tensor]:
        learner = self.learner
        self.checked_queued_steps = False
        if not self.settings.averages_parameters:
            learner.unaveraged = None
        elif learner.unaveraged is None:  # the average starts, or starts again, from the model
            learner.unaveraged = Parameters._make(tensor.clone() for tensor in learner.parameters)
        tensors = [*learner.parameters, *(learner.unaveraged or ()), self.chains.hidden, self.chains.rng]
        if self.settings.guards_against_collapse:
            learner.guard = learner.guard or Guard.starting_at(learner.parameters)
            tensors.append(learner.guard.collapses)
        else:
            learner.guard = None
        if self.exchange is not None and learner.ladders is not None:
            tensors.append(learner.ladders)
        if self.settings.beta != 1:  # otherwise the next update replaces them, so they need no copy
            tensors += self.chains.statistics
        return tensors

    def after_going_back(self) -> None:
        for statistic in self.chains.statistics:
            statistic.nan_to_num_()  # even with no weight, a NaN would spoil the next average
        guard = self.learner.guard
        if guard and self.checked_queued_steps:  # its best parameters may come from the steps that were taken back
            for best, tensor in zip(guard.best, self.learner.parameters, strict=True):
                best.copy_(tensor)

    def _temper(self, exchange: Exchange, state: WeightedState, step: int) -> None:
        """Replaces this rank's chains by the coldest rung of their ladders."""
        if not len(state.chains):  # the draw number must keep up with the other ranks'
            state.rng[1] += 2 * self.settings.sweeps
            return
        shape = (len(self.chains.hidden), self.settings.n_temperatures)
        noise = 1 - generator(self.timeline.seed, Purpose.EXCHANGE, step).random(shape)[self.share]
        state.chains.copy_(exchange.round(self._moving, state.rng, turn=step, noise=noise))

    def _anchors(self, step: int) -> Tensor:
        rows = self.data.probe(self.timeline)[0]
        first = int(step * _GOLDEN_RATIO % 1 * (max(len(rows) - ANCHORS, 0) + 1))
        return rows[first : first + ANCHORS]

    def _jump(self, parameters: Parameters, hidden: Tensor, rng: Tensor, step: int, first_chain: int = 0) -> Tensor:
        scouts = SCOUTS if step % JUMP_EVERY == 0 else 0
        return self.offer_jumps(hidden, self._anchors(step), parameters, rng, scouts, None, first_chain)

    def _check_for_collapse(self, guard: Guard) -> None:
        learner = self.learner
        models = [learner.parameters] if learner.unaveraged is None else [learner.parameters, learner.unaveraged]
        self.checked_queued_steps = True
        has_prior = bool(self.rule.l1 or self.rule.l2)
        guard.check(models, learner.judge(Run(self.data, self.timeline)), has_prior, self.ranks)

    def advance(self, segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
        learner, guard = self.learner, self.learner.guard
        schedules = self.settings.rates_and_betas(self.timeline, len(self.chains.hidden), fractions, steps_done)
        planned_rates, betas = upload(schedules, segment.order.device)
        if self.gaussian_slowdown is not None:
            planned_rates = planned_rates * self.gaussian_slowdown
        rates = planned_rates if guard is None else planned_rates * guard.rate_factor
        batching = Batching(len(segment.order), segment.steps)
        rule, applied = self.rule, []
        for launch in launches(self.settings, self.timeline, fractions, steps_done):
            moving = learner.parameters if launch.settling else self._moving
            state = self._state(moving, self.share)
            if self.exchange:
                self._temper(self.exchange, state, launch.first_step)
            if launch.jump_before:
                self._jump(moving, state.chains, state.rng, launch.first_step, self.share.start)

            places = launch.places
            if self.settings.damps(self.timeline):
                self.damper = self.damper or Damper(
                    moving, self._anchors(launch.first_step // DAMP_EVERY + 1), learner.units
                )
                self.damper.limit(rates[places])
            order = segment.order[batching.start(places.start) : batching.start(places.stop)]
            batches = (segment.data[0], order, rates[places], betas[places])
            applied.append(self.update(*batches, state, rule, self.share.start, self.ranks.all_reduce))

            if launch.damp_after and self.damper is not None:
                self.damper.damp(moving)
                self.damper = None
            if launch.average_after:
                for average, latest in zip(learner.parameters, moving, strict=True):
                    average.lerp_(latest, launch.average_after)
            if launch.guard_after and guard is not None:
                self._check_for_collapse(guard)
                rates[places.stop :] = planned_rates[places.stop :] * guard.rate_factor
        if launch.settling:  # so that a later partial_fit goes on from them
            for latest, settled in zip(self._moving, learner.parameters, strict=True):
                latest.copy_(settled)
        return torch.where(torch.cat(applied), rates, torch.nan)[:, None]

    @property
    def can_resist_memorising(self) -> bool:
        return self.settings.chooses_l2 and not (self.timeline.automatic_l2 or self.timeline.open_ended)

    def resist_memorising(self, memorised: float) -> None:
        """The evidence for a normal prior is greatest where l2 |W|^2 is the gap between training and new rows.

        It is set once, with a margin, since W will shrink under it.
        """
        squares = self.ranks.gather(float(self.learner.parameters.weight.square().sum()))[0]
        rows = self.timeline.batch_size * self.timeline.steps_per_epoch
        self.timeline.automatic_l2 = min(_PRIOR_MARGIN * memorised / squares, 1 / (_LEAST_PRIOR_VARIANCE * rows))

    def _jump_acceptance(self) -> float:
        hidden, rng = self.chains.hidden, self.chains.rng.clone()
        accepted = [self._jump(self.learner.parameters, hidden.clone(), rng, step=0) for _ in range(2)]
        return float(torch.cat(accepted).float().mean())

    def finish(self) -> None:
        updates, learner = self.timeline.steps_done, self.learner
        if not (self.settings.chains_jump and worth_balancing(updates, learner.parameters)):
            return
        work = updates * len(self.chains.hidden) * self.products / 2
        jumps_serve = self.ranks.gather(self._jump_acceptance())[0] > GOOD_ACCEPTANCE
        model = learner.model(self.settings.precision, trained=True)
        learner.restore(list(balanced(model, Run(self.data, self.timeline), work, jumps_serve)))

    def epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        return {"step_size": float(log_means[0])}

    def diagnostics(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self.settings.chains_jump:
            found["jump_acceptance"] = self._jump_acceptance()
        if self.learner.guard is not None:
            found["collapses"] = int(self.learner.guard.collapses)
        if self.settings.chooses_l2:
            found["l2"] = self.timeline.automatic_l2
        return found

    def join_ranks(self) -> None:
        for states in (self.chains.hidden, self.learner.ladders):
            if states is not None and self.ranks.size > 1:
                share = self.ranks.share_of_chains(len(states))
                own = torch.zeros_like(states, dtype=torch.uint8)
                own[share] = states[share]
                states.copy_(self.ranks.max(own))
