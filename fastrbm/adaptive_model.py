"""What the ReLU RBM and the supervised layer share: the adaptive steps, their schedule and the data's scale."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrbm import edits
from fastrbm.data.checks import Summary
from fastrbm.data.feed import Segment
from fastrbm.devices import upload
from fastrbm.errors import check_number
from fastrbm.ops.checks import check_rule, check_state
from fastrbm.training.course import START, Course
from fastrbm.training.job import Job
from fastrbm.training.loop import Advance
from fastrbm.training.routes import STEPS_ROUTE, Routes
from fastrbm.training.trainable import Trainable
from fastrbm_kernels.job import steps_job
from fastrbm_kernels.state import LOG_NUMERATORS, AdaptiveState, Parameters, Rule

COOLDOWN_FRACTION = 0.3
ACTIVATIONS = ("auto", "relu", "linear")


def random_weight(visible: int, hidden: int, deviation: float, seed: int, device: torch.device) -> Tensor:
    """Drawn on the host, so that every device and rank starts alike."""
    weight = np.random.default_rng((seed, START)).standard_normal((visible, hidden), np.float32)
    return torch.from_numpy(weight).mul_(deviation).to(device)


def spread(mean: Tensor, variance: Tensor) -> Tensor:
    """The standard deviation; failing that the size of the constant, and failing that 1."""
    return torch.where(variance > 0, variance.sqrt(), torch.where(mean != 0, mean.abs(), 1.0)).clamp(min=1e-30)


def merged(tensors: dict[str, Tensor], name: str, summary: Summary) -> tuple[Tensor, Tensor]:
    """The mean and variance of this chunk together with all earlier ones, which `tensors[name]` keeps."""
    if name in tensors:
        mean, variance, earlier_rows = tensors[name]
        rows = earlier_rows + summary.rows
        share = summary.rows / rows
        shift = summary.mean - mean
        variance = variance.lerp(summary.variance, share) + share * (1 - share) * shift.square()
        moments = torch.stack([mean + share * shift, variance, rows])
    else:
        moments = torch.stack([summary.mean, summary.variance, torch.full_like(summary.mean, summary.rows)])
    tensors[name] = moments
    return moments[0], moments[1]


class AdaptiveModel(Trainable):
    """The steps work on scaled, centred data. `_export` and `_rescale` convert to and from the plain parameters."""

    rule: str
    positive_slope: float
    negative_slope: float

    _state_names: tuple[str, ...]  # of AdaptiveState's tensors, in `_tensors`
    _divergence_cure = "Use the default rule='stable', and check the data for extreme outliers."

    def _rule(self, linear_output: bool) -> Rule:
        return Rule(self.rule, float(self.positive_slope), float(self.negative_slope), linear_output)

    @property
    def _fitted_rule(self) -> Rule:
        return Rule(*self._facts["rule"])

    @property
    def _state(self) -> AdaptiveState:
        return AdaptiveState(*(self._tensors[name] for name in self._state_names))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_number("positive_slope", self.positive_slope)
        check_number("negative_slope", self.negative_slope)
        check_rule(self._rule(False))

    def _auto_batch_size(self, rows: int, stream: bool) -> int:
        return max(2 ** int(math.log2(min(max(rows / 400, 16), 1024))), 64 * stream)

    def _auto_epochs(self, job: Job, steps_per_epoch: int) -> int:
        return min(math.ceil(4500 / steps_per_epoch), 200)

    def _start(self, job: Job, course: Course) -> tuple[dict[str, Tensor], dict[str, Any]]:
        visible, hidden = job.sources[0].width, self._hidden_width(job.sources)
        weight = random_weight(visible, hidden, 1 / (visible**0.5 + hidden**0.5), course.seed, job.device)
        tensors = Parameters(weight, weight.new_zeros(visible), weight.new_zeros(hidden))._asdict()
        facts = {"rule": list(self._rule(self._wants_linear_output(job, course)))}
        self._rescale(tensors, facts, job, course, fresh=True)
        return tensors, facts

    def _take_up(self, job: Job, course: Course) -> None:
        rule, before = self._rule(self._keeps_linear_output(job, course)), self._parameters()
        stale = "scale" not in self._tensors or rule.name != self._fitted_rule.name
        if not stale and not edits.surely_unedited(before):  # a user may have edited the parameters
            stale = not all(map(torch.equal, before, self._plain_parameters()))
        if stale:
            self._tensors.pop("scale", None)
        self._facts["rule"] = list(rule)
        self._rescale(self._tensors, self._facts, job, course, fresh=False)

    def _drifted(self, tensors: dict[str, Tensor], mean: Tensor, scale: Tensor) -> bool:
        """Whether a stream has moved away from the scale and centre that its earlier chunks gave."""
        if "scale" not in tensors:
            return True
        shift = (mean * tensors["scale"] - tensors["visible_mean"]).square().mean()
        return bool(((tensors["scale"] / scale).log().abs().max() > 0.3) | (shift > 0.1))

    def _export(self) -> None:
        self._tensors.update(self._plain_parameters()._asdict())

    def _prepare(self, job: Job, course: Course, routes: Routes) -> Advance:
        state = self._state
        rule = self._fitted_rule
        check_state(AdaptiveState, state)
        check_rule(rule)
        data_type, *target_types = job.delivered_types
        if target_types:
            rule = rule._replace(target_scale=1 / self._facts["output_spread"])
        work = steps_job(
            state.weight,
            data_type,
            rows=job.most_rows_a_rank(course),
            rule=rule,
            highest=self.precision == "highest",
            target_type=target_types[0] if target_types else None,
            distributed=job.ranks.size > 1,
        )
        run_steps = routes.choose(STEPS_ROUTE, work, job.planned_steps(course))

        def advance(segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
            cooldown = np.ones(segment.steps)
            if rule.name != "published":
                cooldown = np.minimum((1 - fractions) / COOLDOWN_FRACTION, 1)
            factors = upload(cooldown.astype(np.float32), job.device)
            targets = segment.data[1] if target_types else None
            log = run_steps(segment.data[0], targets, segment.order, factors, state, rule, job.ranks.all_reduce)
            return log[:, :LOG_NUMERATORS]

        return advance

    def _start_steps(self) -> list[str]:
        return [name for name in self._state_names if name not in ("visible_mean", "scale")]

    def _epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        error, step, _ = log_means.tolist()
        return {"error": error * self._facts["output_spread"] ** 2, "step_size": step}

    def _worse_than_mean(self, job: Job, probe: list[Tensor]) -> bool:
        of_the_mean = (probe[-1] - job.summaries[-1].mean).square().mean()
        return not -float(self._row_scores(probe, job.rows).mean()) <= 1.02 * float(of_the_mean)

    @abstractmethod
    def _wants_linear_output(self, job: Job, course: Course) -> bool: ...

    @abstractmethod
    def _keeps_linear_output(self, job: Job, course: Course) -> bool:
        """As `_wants_linear_output`, for a model that is already fitted."""

    @abstractmethod
    def _rescale(
        self, tensors: dict[str, Tensor], facts: dict[str, Any], job: Job, course: Course, fresh: bool
    ) -> None:
        """Makes the training state from the plain parameters, unless the present one still suits the data."""

    @abstractmethod
    def _plain_parameters(self) -> Parameters: ...
