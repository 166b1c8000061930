"""The supervised layer's learner. Each input column has its own scale, and the targets share one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.errors import check_choice
from fastrbm.inference.layer import Layer, mean_squared_errors
from fastrbm.learners.adaptive import ACTIVATIONS, AdaptiveLearner, AdaptiveSettings, random_parameters
from fastrbm.learners.learner import Run
from fastrbm.learners.moments import Moments, common_spread, merged, spread
from fastrbm_kernels.state import Parameters

# Noise takes rectified targets a little below 0. If that holds this share of a column's variance, it is signed.
_SIGNED_SHARE = 0.02


def _targets_are_signed(run: Run, variance: Tensor) -> bool:
    targets = run.data.probe(run.timeline)[1]
    return bool((targets.double().clamp(max=0).square().mean(0) > _SIGNED_SHARE * variance).any())


@dataclass(frozen=True)
class ReluLayerSettings(AdaptiveSettings):
    output_activation: str

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, ("stable", "published"))
        check_choice("output_activation", self.output_activation, ACTIVATIONS)
        super().__post_init__()

    @property
    def lets_the_targets_decide(self) -> bool:
        return self.output_activation == "auto" and self.rule != "published"

    def new_learner(self, run: Run) -> "ReluLayerLearner":
        linear = self.output_activation == "linear"
        if self.lets_the_targets_decide:
            linear = _targets_are_signed(run, run.data.summaries[1].variance)
        learner = ReluLayerLearner(random_parameters(run), rule=self.step_rule(linear))
        learner.rescale(run, fresh=True)
        learner.publish()
        return learner

    def learner_with(self, parameters: Parameters) -> "ReluLayerLearner":
        return ReluLayerLearner(parameters, rule=self.step_rule(self.output_activation == "linear"))


@dataclass(eq=False, kw_only=True)
class ReluLayerLearner(AdaptiveLearner):
    unscaled_field = "visible_bias"  # which a layer never uses

    target_moments: Moments | None = None
    vector_targets: bool | None = None  # whether y was a vector; None before any y

    @property
    def layer(self) -> Layer:
        return Layer(self.parameters, visible_units=self.rule.output_units, hidden_units=self.rule.output_units)

    def continue_with(self, settings: ReluLayerSettings, run: Run) -> None:
        linear = settings.output_activation == "linear"
        if settings.lets_the_targets_decide:
            linear = self.rule.linear_output
            targets = run.data.summaries[1]
            if not linear and targets.has_negative:  # signed targets may first come in a later chunk
                linear = _targets_are_signed(run, merged(self.target_moments, targets).variance)
        self.continue_under(settings.step_rule(linear), run)

    def rescale(self, run: Run, fresh: bool) -> None:
        self.moments = merged(self.moments, run.data.summaries[0])
        self.target_moments = merged(self.target_moments, run.data.summaries[1])
        if self.vector_targets is None:
            self.vector_targets = run.data.sources[1].vector
        published = self.rule.name == "published"
        weight, visible_bias, bias = self.parameters
        mean = self.moments.mean
        scale = 1 / spread(mean, self.moments.variance)
        output_spread = float(common_spread(self.target_moments))
        if published:
            mean, scale, output_spread = torch.zeros_like(mean), torch.ones_like(scale), 1.0
        elif fresh:  # the stable rule's loss is convex, so it starts from predicting the mean
            weight, bias = torch.zeros_like(weight), self.target_moments.mean.float()
        if self.suits(mean, scale) and 0.5 < output_spread / self.output_spread < 2:
            return

        scaled = Parameters(
            weight=(weight / scale[:, None] / output_spread).float(),
            visible_bias=visible_bias,
            hidden_bias=((bias + mean @ weight.double()) / output_spread).float(),
        )
        hidden_mean = (self.target_moments.mean / output_spread * (not published)).float()
        state = ops.adaptive_state(scaled, visible_mean=(mean * scale).float(), hidden_mean=hidden_mean)
        self.state = state._replace(scale=scale.float())
        self.output_spread = output_spread

    def unscaled_parameters(self) -> Parameters:
        assert self.state is not None
        s = self.state
        bias = s.hidden_bias - (s.weight * s.visible_mean[:, None]).sum(0)
        return Parameters(s.weight * s.scale[:, None] * self.output_spread, s.visible_bias, bias * self.output_spread)

    def model_tensors(self) -> list[Tensor]:
        assert self.state is not None
        return [self.state.weight, self.state.hidden_bias]

    def row_scores(self, rows: list[Tensor], training_rows: int, care: int = 1) -> Tensor:
        inputs, targets = rows
        return -mean_squared_errors(self.layer.up(inputs), targets)

    def idle_units(self, rows: Tensor) -> list[int]:
        """An output that stays on the negative side only follows its targets."""
        return []
