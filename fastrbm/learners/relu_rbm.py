"""The leaky-ReLU RBM's learner. One scale serves all columns, so the weights need none."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.errors import check_choice, check_count, check_number
from fastrbm.inference.layer import Layer
from fastrbm.learners.adaptive import ACTIVATIONS, AdaptiveLearner, AdaptiveSettings, random_parameters
from fastrbm.learners.learner import Run
from fastrbm.learners.moments import common_spread, merged
from fastrbm_kernels.state import Parameters, Rule


@dataclass(frozen=True)
class ReluRbmSettings(AdaptiveSettings):
    n_components: int
    learning_rate: float | None
    visible_activation: str

    def __post_init__(self) -> None:
        check_choice("visible_activation", self.visible_activation, ACTIVATIONS)
        if self.rule == "constant":
            check_number("With rule='constant', learning_rate", self.learning_rate, "(0, inf)")
        elif self.learning_rate is not None:
            raise ValueError(
                f"rule={self.rule!r} computes its own step. Leave learning_rate out, or use rule='constant'."
            )
        super().__post_init__()
        check_count("n_components", self.n_components)

    def step_rule(self, linear_output: bool) -> Rule:
        return super().step_rule(linear_output)._replace(constant_step=float(self.learning_rate or 0))

    def wants_linear_units(self, run: Run) -> bool:
        if self.visible_activation == "auto" and self.rule != "published":
            return run.data.summaries[0].has_negative
        return self.visible_activation == "linear"

    def new_learner(self, run: Run) -> "ReluRbmLearner":
        learner = ReluRbmLearner(random_parameters(run), rule=self.step_rule(self.wants_linear_units(run)))
        learner.rescale(run, fresh=True)
        learner.publish()
        return learner

    def learner_with(self, parameters: Parameters) -> "ReluRbmLearner":
        return ReluRbmLearner(parameters, rule=self.step_rule(self.visible_activation == "linear"))


@dataclass(eq=False, kw_only=True)
class ReluRbmLearner(AdaptiveLearner):
    unscaled_field = "weight"

    @property
    def layer(self) -> Layer:
        return Layer(self.parameters, visible_units=self.rule.output_units, hidden_units=self.rule.units)

    def continue_with(self, settings: ReluRbmSettings, run: Run) -> None:
        linear = settings.wants_linear_units(run)
        if settings.visible_activation == "auto":
            if linear and not self.rule.linear_output:
                raise ValueError(
                    "X has negative values, but the earlier data had none, so the visible units are rectified and "
                    "cannot fit them. Set visible_activation='linear', best from the first chunk on."
                )
            linear = self.rule.linear_output
        self.continue_under(settings.step_rule(linear), run)

    def rescale(self, run: Run, fresh: bool) -> None:
        self.moments = merged(self.moments, run.data.summaries[0])
        published = self.rule.name == "published"
        mean = self.moments.mean
        scale = 1 / common_spread(self.moments)
        if published:
            mean, scale = torch.zeros_like(mean), torch.ones_like(scale)
        if self.suits(mean, scale):
            return

        weight, visible_bias, hidden_bias = self.parameters
        factor = float(scale)
        visible_mean = (mean * scale).float()
        if not fresh:
            hidden_bias = factor * hidden_bias + (weight * visible_mean[:, None]).sum(0)
        hidden_mean = torch.zeros_like(hidden_bias)
        if not published:
            rows = run.data.probe(run.timeline)[0][:256] * factor - visible_mean
            hidden_mean = self.rule.units.mean(torch.addmm(hidden_bias, rows, weight)).mean(0)
        visible_bias = visible_mean if fresh else factor * visible_bias + (weight * hidden_mean).sum(1)
        scaled = Parameters(weight, visible_bias.clone(), hidden_bias.clone())
        self.state = ops.adaptive_state(scaled, visible_mean=visible_mean, hidden_mean=hidden_mean, scale=factor)
        self.output_spread = 1 / factor

    def unscaled_parameters(self) -> Parameters:
        assert self.state is not None
        return ops.plain_parameters(self.state)

    def model_tensors(self) -> list[Tensor]:
        assert self.state is not None
        return [self.state.weight, self.state.visible_bias, self.state.hidden_bias, self.state.hidden_mean]

    def row_scores(self, rows: list[Tensor], training_rows: int, care: int = 1) -> Tensor:
        return -self.layer.squared_errors(rows[0])
