"""The Bernoulli RBM's learner: persistent contrastive divergence, with a weighted average of the chains' statistics."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm import ops
from fastrbm.data.checks import cosines
from fastrbm.errors import is_auto
from fastrbm.inference.layer import Layer
from fastrbm.inference.likelihood import pseudo_likelihood
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.learners.collapse import Guard, independent_columns, quick_scores
from fastrbm.learners.learner import Learner, Run, Stepper, same_shapes
from fastrbm.learners.moments import Moments, merged
from fastrbm.learners.pcd_schedules import PcdSchedules
from fastrbm.learners.pcd_start import starting_weight
from fastrbm.learners.pcd_stepper import PcdStepper
from fastrbm.runtime import edits
from fastrbm.runtime.devices import upload
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels.state import Parameters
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
        hidden, seed = run.data.hidden, run.timeline.seed
        weight = starting_weight(run, from_data=self.chains_jump)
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
    guard: Guard | None = None  # with the automatic rate
    ladders: Tensor | None = None  # with tempering: (chains, temperatures, visible)
    tempering_route: str | None = None
    jump_route: str | None = None
    signature: float | None = None  # of the parameters as training left them, to show a user's edit
    earlier_draws: int = 0  # unseeded sampling calls that its file counted, after which their sequence goes on

    @property
    def layer(self) -> Layer:
        return Layer(self.parameters, BERNOULLI, BERNOULLI)

    def model(self, precision: str, trained: bool = False) -> BernoulliModel:
        """Chains that have not been `trained` are coin flips, which say nothing of the model."""
        hidden = len(self.parameters.hidden_bias)
        base_bias = None if self.moments is None else pad(_base_bias(self.moments), (0, hidden))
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
            self._start_again_from_parameters()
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
        return PcdStepper(self, settings, run)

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
        self._start_again_from_parameters()

    def _start_again_from_parameters(self) -> None:
        self.unaveraged = None
        self.guard = self.guard and Guard.starting_at(self.parameters, self.guard.collapses)

    def row_scores(self, rows: list[Tensor], training_rows: int, care: int = 1) -> Tensor:
        hidden = self.parameters.weight.shape[1]
        flips = min(max(training_rows // 4, 2**18 // hidden, 2048), 16384)  # each costs a pass over the hidden units
        return pseudo_likelihood(
            BERNOULLI.encode(rows[0]), self.parameters, most_units=max(care * flips // len(rows[0]), 1)
        )

    def figures(self, run: Run, training_score: float | None) -> dict[str, float]:
        rows = run.data.scored_rows(run.timeline)
        if training_score is None:
            training_score = float(self.row_scores(rows, training_rows=0).mean())  # roughly: nothing is decided by it
        return {"error": float(self.layer.squared_errors(rows[0]).mean()), "pseudo_likelihood": training_score}

    def is_worse_than_the_mean(self, run: Run) -> bool:
        assert self.moments is not None
        rows = run.data.probe(run.timeline)[0]
        floor = quick_scores(rows, independent_columns(_base_bias(self.moments)))
        return not float(quick_scores(rows, self.parameters).mean()) >= 1.02 * float(floor.mean())
