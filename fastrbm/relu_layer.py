"""One supervised leaky-ReLU layer with a computed step: Theorem 1 of the adaptive-step paper."""

from typing import Any

import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from torch import Tensor

from fastrbm import ops
from fastrbm.adaptive_model import ACTIVATIONS, AdaptiveModel, merged, spread
from fastrbm.arrays import like
from fastrbm.data.checks import check_weights, open_column
from fastrbm.data.sources import Source, open_source
from fastrbm.devices import CPU
from fastrbm.errors import check_choice
from fastrbm.training.course import Course
from fastrbm.training.job import Job
from fastrbm_kernels.reference.adaptive import activate
from fastrbm_kernels.state import AdaptiveState, Parameters

# Noise takes rectified targets a little below 0. If that holds this share of a column's variance, it is signed.
_SIGNED_SHARE = 0.02


class ReluLayer(MultiOutputMixin, RegressorMixin, AdaptiveModel):
    """The regressor `F(X W + b)`, trained with no learning rate.

    Args:
        n_components: The number of outputs. It is taken from y, and if given must agree.
        rule: "stable", or "published": the theorem exactly, which can diverge once a target is negative.
        negative_slope, positive_slope: F's slopes. Only the published rule takes any two.
        output_activation: "relu", "linear", or "auto": linear if the targets are plainly signed.

    docs/api.md describes the settings that all estimators have.
    """

    _state_names = ("scaled_weight", "visible_bias", "scaled_hidden_bias", *AdaptiveState._fields[3:])
    _kept = ("scaled_weight", "scaled_hidden_bias")
    _products = 3

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rule: str = "stable",
        negative_slope: float = 0.01,
        positive_slope: float = 1.0,
        output_activation: str = "auto",
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        validation_fraction: float | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        device: str = "auto",
        precision: str = "auto",
        distributed: bool = False,
    ) -> None:
        self.n_components = n_components
        self.rule = rule
        self.negative_slope = negative_slope
        self.positive_slope = positive_slope
        self.output_activation = output_activation
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    def predict(self, X: Any) -> Any:
        """A vector if there is one output and y was one."""
        outputs = self._over_visible(self._outputs, X)
        return like(X, outputs[:, 0] if self._facts.get("vector") else outputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as for every scikit-learn regressor."""
        outputs, targets = self._over_visible(self._outputs, X).cpu(), open_column(y, "y").gathered(CPU, torch.float64)
        return float(r2_score(targets, outputs, sample_weight=check_weights(sample_weight, len(outputs))))

    def _outputs(self, inputs: Tensor) -> Tensor:
        weight, _, bias = self._parameters(inputs)
        return activate(torch.addmm(bias, inputs, weight), self._fitted_rule.output_slopes)

    def _check_settings(self) -> None:
        check_choice("rule", self.rule, ("stable", "published"))
        check_choice("output_activation", self.output_activation, ACTIVATIONS)
        super()._check_settings()

    def _open(self, X: Any, y: Any) -> list[Source]:
        inputs = open_source(X)
        y = inputs.labels if y is None else y
        if y is None:
            raise ValueError("ReluLayer requires y to be passed, but the target y is None.")
        targets = open_column(y, "y")
        if targets.rows != inputs.rows:
            raise ValueError(f"X has {inputs.rows} rows and y has {targets.rows}; these numbers are inconsistent.")
        if self.n_components not in (None, targets.width):
            raise ValueError(f"n_components={self.n_components}, but y has {targets.width} columns; leave it out.")
        return [inputs, targets]

    def _open_validation(self, validation: Any) -> list[Source]:
        return self._open(*validation) if isinstance(validation, tuple) else self._open(validation, None)

    def _hidden_width(self, sources: list[Source]) -> int:
        return sources[1].width

    def _facts_without_data(self) -> dict[str, Any]:
        return {"rule": list(self._rule(self.output_activation == "linear"))}

    def _wants_linear_output(self, job: Job, course: Course) -> bool:
        if self.output_activation != "auto" or self.rule == "published":
            return self.output_activation == "linear"
        return self._signed(job, course, job.summaries[1].variance)

    def _keeps_linear_output(self, job: Job, course: Course) -> bool:
        """Signed targets may first come in a later chunk."""
        if self.output_activation != "auto" or self.rule == "published":
            return self._wants_linear_output(job, course)
        if self._fitted_rule.linear_output or not job.summaries[1].has_negative:
            return self._fitted_rule.linear_output
        return self._signed(job, course, merged(dict(self._tensors), "target_moments", job.summaries[1])[1])

    @staticmethod
    def _signed(job: Job, course: Course, variance: Tensor) -> bool:
        return bool((job.probe(course)[1].double().clamp(max=0).square().mean(0) > _SIGNED_SHARE * variance).any())

    def _rescale(
        self, tensors: dict[str, Tensor], facts: dict[str, Any], job: Job, course: Course, fresh: bool
    ) -> None:
        weight, visible_bias, bias = (tensors[name] for name in Parameters._fields)
        mean, variance = merged(tensors, "moments", job.summaries[0])
        target_mean, target_variance = merged(tensors, "target_moments", job.summaries[1])
        scale, output_spread = (
            1 / spread(mean, variance),
            float(spread(target_mean.abs().mean(), target_variance.mean())),
        )
        facts.setdefault("vector", job.sources[1].vector)
        if self.rule == "published":
            mean, scale, output_spread = torch.zeros_like(mean), torch.ones_like(scale), 1.0
        elif fresh:  # the stable rule's loss is convex, so it starts from predicting the mean
            weight, bias = torch.zeros_like(weight), target_mean.float()
        if not self._drifted(tensors, mean, scale) and 0.5 < output_spread / facts["output_spread"] < 2:
            return
        scaled = (
            weight / scale[:, None] / output_spread,
            visible_bias,
            (bias + mean @ weight.double()) / output_spread,
        )
        centres = (mean * scale).float(), (target_mean / output_spread * (self.rule != "published")).float()
        state = ops.adaptive_state([tensor.float() for tensor in scaled], *centres)
        tensors.update(zip(self._state_names, state._replace(scale=scale.float()), strict=True))
        facts["output_spread"] = output_spread

    def _plain_parameters(self) -> Parameters:
        s, output_spread = self._state, self._facts["output_spread"]
        bias = s.hidden_bias - (s.weight * s.visible_mean[:, None]).sum(0)
        return Parameters(s.weight * s.scale[:, None] * output_spread, s.visible_bias, bias * output_spread)

    def _row_scores(self, rows: list[Tensor], training_rows: int) -> Tensor:
        return -(self._outputs(rows[0]) - rows[1]).double().square().mean(1)

    def _idle_units(self, rows: Tensor) -> list[int]:
        return []
