"""The leaky-ReLU RBM, whose learning step is computed."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm import ops
from fastrbm.adaptive_model import ACTIVATIONS, AdaptiveModel, merged, spread
from fastrbm.errors import check_choice, check_number
from fastrbm.model import weighted_mean
from fastrbm.rbm import RBM
from fastrbm.training.course import Course
from fastrbm.training.job import Job
from fastrbm_kernels.reference.adaptive import activate
from fastrbm_kernels.state import AdaptiveState, Parameters, Rule


class ReluRBM(RBM, AdaptiveModel):
    """An RBM of leaky-ReLU units, trained by deterministic CD-1 with a step that needs no tuning.

    Args:
        n_components: Hidden units.
        rule: "stable"; "published", the paper's exact rule, which often diverges; or "constant".
        learning_rate: The step of the constant rule, and of no other.
        negative_slope, positive_slope: The activation's slopes. Only the published rule takes any two.
        visible_activation: "relu", "linear", or "auto": linear if the data have a negative value.

    docs/api.md describes the settings that all estimators have.
    """

    _state_names = ("weight", "scaled_visible_bias", "scaled_hidden_bias", *AdaptiveState._fields[3:])
    _kept = (*_state_names[:3], "hidden_mean")
    _products = 7

    def __init__(
        self,
        n_components: int = 256,
        *,
        rule: str = "stable",
        learning_rate: float | None = None,
        negative_slope: float = 0.01,
        positive_slope: float = 1.0,
        visible_activation: str = "auto",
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
        self.learning_rate = learning_rate
        self.negative_slope = negative_slope
        self.positive_slope = positive_slope
        self.visible_activation = visible_activation
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the mean squared reconstruction error."""
        return -weighted_mean(self._over_visible(self._squared_errors, X), sample_weight)

    @property
    def visible_activation_(self) -> str:
        check_is_fitted(self)
        return "linear" if self._fitted_rule.linear_output else "relu"

    def _check_settings(self) -> None:
        check_choice("visible_activation", self.visible_activation, ACTIVATIONS)
        if self.rule == "constant":
            check_number("With rule='constant', learning_rate", self.learning_rate, "(0, inf)")
        elif self.learning_rate is not None:
            raise ValueError(
                f"rule={self.rule!r} computes its own step. Leave learning_rate out, or use rule='constant'."
            )
        super()._check_settings()

    def _rule(self, linear_output: bool) -> Rule:
        return super()._rule(linear_output)._replace(constant_step=float(self.learning_rate or 0))

    def _slopes(self, hidden: bool) -> tuple[float, float]:
        return self._fitted_rule.slopes if hidden else self._fitted_rule.output_slopes

    def _facts_without_data(self) -> dict[str, Any]:
        return {"rule": list(self._rule(self.visible_activation == "linear"))}

    def _wants_linear_output(self, job: Job, course: Course) -> bool:
        if self.visible_activation == "auto" and self.rule != "published":
            return job.summaries[0].has_negative
        return self.visible_activation == "linear"

    def _keeps_linear_output(self, job: Job, course: Course) -> bool:
        linear = self._fitted_rule.linear_output
        if self.visible_activation != "auto":
            return self.visible_activation == "linear"
        if self._wants_linear_output(job, course) and not linear:
            raise ValueError(
                "X has negative values, but the earlier data had none, so the visible units are rectified and cannot "
                "fit them. Set visible_activation='linear', best from the first chunk on."
            )
        return linear

    def _rescale(
        self, tensors: dict[str, Tensor], facts: dict[str, Any], job: Job, course: Course, fresh: bool
    ) -> None:
        weight, visible_bias, hidden_bias = (tensors[name] for name in Parameters._fields)
        mean, variance = merged(tensors, "moments", job.summaries[0])
        scale = 1 / spread(mean.abs().mean(), variance.mean())
        if self.rule == "published":
            mean, scale = torch.zeros_like(mean), torch.ones_like(scale)
        if not self._drifted(tensors, mean, scale):
            return
        visible_mean, factor = (mean * scale).float(), float(scale)
        hidden_bias = hidden_bias if fresh else factor * hidden_bias + (weight * visible_mean[:, None]).sum(0)
        hidden_mean = torch.zeros_like(hidden_bias)
        if self.rule != "published":
            sums = torch.addmm(hidden_bias, job.probe(course)[0][:256] * factor - visible_mean, weight)
            hidden_mean = activate(sums, Rule(*facts["rule"]).slopes).mean(0)
        visible_bias = visible_mean if fresh else factor * visible_bias + (weight * hidden_mean).sum(1)
        state = ops.adaptive_state(
            (weight, visible_bias.clone(), hidden_bias.clone()), visible_mean, hidden_mean, factor
        )
        tensors.update(zip(self._state_names, state, strict=True))
        facts["output_spread"] = 1 / factor

    def _plain_parameters(self) -> Parameters:
        return ops.plain_parameters(self._state)

    def _epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        second_step = {"visible_step_size": float(log_means[2])} if self._fitted_rule.name == "published" else {}
        return {**super()._epoch_figures(log_means), **second_step}

    def _row_scores(self, rows: list[Tensor], training_rows: int) -> Tensor:
        return -self._squared_errors(rows[0])

    def _idle_units(self, rows: Tensor) -> list[int]:
        """Dead: on the negative side for every row. A few rows cannot tell."""
        weight, _, bias = self._parameters(rows)
        return (torch.addmm(bias, rows, weight).amax(0) < 0).nonzero()[:, 0].tolist() if len(rows) >= 16 else []
