"""The learner of RBM and BernoulliRBM: persistent chains, with a weighted average of their statistics."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm import ops
from fastrbm.data.checks import cosines
from fastrbm.data.schema import Kinds, Schema, check_kinds, visible_units
from fastrbm.errors import check_number, is_auto
from fastrbm.inference.layer import Layer
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.learners.collapse import Guard, Judge, sampled_scores
from fastrbm.learners.learner import Learner, Run, Stepper, same_shapes
from fastrbm.learners.moments import Moments, merged
from fastrbm.learners.pcd_schedules import PcdSchedules
from fastrbm.learners.pcd_start import starting_weight
from fastrbm.learners.pcd_stepper import PcdStepper
from fastrbm.runtime import edits
from fastrbm.runtime.devices import upload
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits


class Chains(NamedTuple):
    """The persistent chains, with what the updates keep beside them."""

    hidden: Tensor  # (chains, hidden), bool
    rng: Tensor
    statistics: Parameters  # their beta-weighted average, in the parameters' shapes
    data_mean: Tensor


def _base_bias(moments: Moments, units: StochasticUnits) -> Tensor:
    return units.bias_for(moments.mean, moments.rows).float()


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
        visible_bias = _base_bias(moments, run.data.units) - weight.sum(1) / 2
        hidden_bias = -(weight * moments.mean.float()[:, None]).sum(0)
        parameters = Parameters(weight, visible_bias, hidden_bias)

        shape = (self.chain_count(run.timeline.batch_size), hidden)
        coins = upload(generator(seed, Purpose.START, 1).integers(2, size=shape, dtype=bool), weight.device)
        learner = PcdLearner(
            parameters, schema=run.data.schema, moments=moments, chains=_new_chains(coins, parameters, moments, seed)
        )
        learner.publish()
        return learner

    def learner_with(self, parameters: Parameters) -> "PcdLearner":
        return PcdLearner(parameters)


@dataclass(frozen=True)
class MixedSettings(PcdSettings):
    unit_interval = False

    columns: Kinds
    identity: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kinds(self.columns)
        if self.identity is not None:
            check_number("identity", self.identity, "(0, 1]")


@dataclass(eq=False, kw_only=True)
class PcdLearner(Learner):
    divergence_cure = "Lower learning_rate or leave it at 'auto', and raise beta or gibbs_steps."

    schema: Schema | None = None  # of an RBM's columns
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
    def units(self) -> StochasticUnits:
        return visible_units(self.schema)

    @property
    def layer(self) -> Layer:
        return Layer(self.parameters, self.units, BERNOULLI)

    def model(self, precision: str, trained: bool = False) -> StochasticModel:
        """Chains that have not been `trained` are coin flips, which say nothing of the model."""
        hidden = len(self.parameters.hidden_bias)
        base_bias = None if self.moments is None else pad(_base_bias(self.moments, self.units), (0, hidden))
        chains = self.chains.hidden if trained and self.chains is not None else None
        return StochasticModel(self.parameters, precision, base_bias, chains, self.units)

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
            self.chains = _new_chains(
                Sampler(model, seed).sweep(visible, 1).bool(), self.parameters, self.moments, seed
            )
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
        return sampled_scores(rows[0], self.model("auto"), care * flips // len(rows[0]), bool(rows[0].isnan().any()))

    def figures(self, run: Run, training_score: float | None) -> dict[str, float]:
        rows = run.data.scored_rows(run.timeline)
        if training_score is None:
            training_score = float(self.row_scores(rows, training_rows=0).mean())  # roughly: nothing is decided by it
        errors = self.layer.squared_errors(run.data.with_means(rows[0]))
        return {"error": float(errors.mean()), "pseudo_likelihood": training_score}

    def judge(self, run: Run) -> Judge:
        return Judge(run.data.holed_probe(run.timeline)[0], self.model("auto"), run.data.has_missing)

    def is_worse_than_the_mean(self, run: Run) -> bool:
        judge = self.judge(run)
        floor = float(judge.scores_of_independent_columns().mean())
        return not float(judge.scores(self.parameters).mean()) >= floor - 0.02 * abs(floor)
