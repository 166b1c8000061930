"""What the ReLU RBM and the supervised layer share: adaptive steps on scaled, centred data."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from torch import Tensor

from fastrbm.data.feed import Segment
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import check_number
from fastrbm.learners.learner import Learner, Run, Settings, Stepper, random_weight, same_shapes
from fastrbm.learners.moments import Moments
from fastrbm.ops.checks import check_rule, check_state
from fastrbm.runtime import edits
from fastrbm.runtime.devices import upload
from fastrbm_kernels.job import steps_job
from fastrbm_kernels.state import LOG_NUMERATORS, AdaptiveState, Parameters, Rule

COOLDOWN_FRACTION = 0.3
ACTIVATIONS = ("auto", "relu", "linear")


@dataclass(frozen=True)
class AdaptiveSettings(Settings):
    rule: str
    positive_slope: float
    negative_slope: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("positive_slope", self.positive_slope)
        check_number("negative_slope", self.negative_slope)
        check_rule(self.step_rule(linear_output=False))

    def step_rule(self, linear_output: bool) -> Rule:
        return Rule(self.rule, float(self.positive_slope), float(self.negative_slope), linear_output)

    def auto_batch_size(self, rows: int, stream: bool) -> int:
        return max(2 ** int(math.log2(min(max(rows / 400, 16), 1024))), 64 * stream)

    def auto_epochs(self, data: TrainingSet, steps_per_epoch: int) -> int:
        return min(math.ceil(4500 / steps_per_epoch), 200)


def random_parameters(run: Run) -> Parameters:
    visible, hidden = run.data.visible, run.data.hidden
    weight = random_weight(run, deviation=1 / (visible**0.5 + hidden**0.5))
    return Parameters(weight, weight.new_zeros(visible), weight.new_zeros(hidden))


@dataclass(eq=False, kw_only=True)
class AdaptiveLearner(Learner):
    """`rescale` makes `state` from the parameters, and `unscaled_parameters` goes back."""

    divergence_cure = "Use the default rule='stable', and check the data for extreme outliers."
    unscaled_field: ClassVar[str]  # the one tensor that `state` and `parameters` share

    rule: Rule
    state: AdaptiveState | None = None  # None until there are data to scale by
    moments: Moments | None = None
    output_spread: float = 1.0  # the steps see their targets divided by this

    @abstractmethod
    def rescale(self, run: Run, fresh: bool) -> None:
        """Takes in the run's data, and makes `state` anew unless the present one still suits them."""

    @abstractmethod
    def unscaled_parameters(self) -> Parameters: ...

    def assign(self, parameters: Parameters) -> Self:
        if not same_shapes(parameters, self.parameters):
            return type(self)(parameters, rule=self.rule)
        shared = {self.unscaled_field: getattr(parameters, self.unscaled_field)}
        return replace(self, parameters=parameters, state=self.state and self.state._replace(**shared))

    def continue_under(self, rule: Rule, run: Run) -> None:
        if self.state is not None and (rule.name != self.rule.name or self.was_edited()):
            self.state = None
        self.rule = rule
        self.rescale(run, fresh=False)

    def was_edited(self, tolerance: float = 0.0) -> bool:
        if edits.surely_unedited(self.parameters):
            return False
        pairs = zip(self.parameters, self.unscaled_parameters(), strict=True)
        return not all((own - trained).abs().max() <= tolerance * trained.abs().max() for own, trained in pairs)

    def suits(self, mean: Tensor, scale: Tensor) -> bool:
        """Whether a stream is still near the centre and scale that its earlier chunks gave."""
        if self.state is None:
            return False
        shift = (mean * self.state.scale - self.state.visible_mean).square().mean()
        stretch = (self.state.scale / scale).log().abs().max()
        return not ((stretch > 0.3) | (shift > 0.1))

    def publish(self) -> None:
        self.parameters = self.unscaled_parameters()

    def stepper(self, settings: AdaptiveSettings, run: Run) -> Stepper:
        return _AdaptiveStepper(self, settings, run)

    def is_worse_than_the_mean(self, run: Run) -> bool:
        probe = run.data.probe(run.timeline)
        of_the_mean = (probe[-1] - run.data.summaries[-1].mean).square().mean()
        return not -float(self.row_scores(probe, run.data.rows).mean()) <= 1.02 * float(of_the_mean)


class _AdaptiveStepper(Stepper):
    def __init__(self, learner: AdaptiveLearner, settings: AdaptiveSettings, run: Run) -> None:
        assert learner.state is not None
        check_state(AdaptiveState, learner.state)
        check_rule(learner.rule)
        data, timeline = run.data, run.timeline
        data_type, *target_types = data.delivered_types
        self.state = learner.state
        self.supervised = bool(target_types)
        self.output_spread = learner.output_spread
        self.rule = learner.rule._replace(target_scale=1 / learner.output_spread) if target_types else learner.rule
        self.all_reduce = data.ranks.all_reduce
        job = steps_job(
            self.state.weight,
            data_type,
            rows=data.most_rows_a_rank(timeline),
            rule=self.rule,
            highest=settings.precision == "highest",
            target_type=target_types[0] if target_types else None,
            distributed=data.ranks.size > 1,
        )
        learner.route, self.take_steps = run.choose_route(job, learner.route, data.planned_steps(timeline))
        self.products = job.products
        self.rows = timeline.batch_size

    def before_steps(self) -> list[Tensor]:
        return [tensor for name, tensor in self.state._asdict().items() if name not in ("visible_mean", "scale")]

    def advance(self, segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
        cooldown = np.ones(segment.steps)
        if self.rule.name != "published":
            cooldown = np.minimum((1 - fractions) / COOLDOWN_FRACTION, 1)
        factors = upload(cooldown.astype(np.float32), segment.order.device)
        inputs = segment.data[0]
        targets = segment.data[1] if self.supervised else None
        log = self.take_steps(inputs, targets, segment.order, factors, self.state, self.rule, self.all_reduce)
        return log[:, :LOG_NUMERATORS]

    def epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        error, hidden_step, visible_step = log_means.tolist()
        figures = {"error": error * self.output_spread**2, "step_size": hidden_step}
        if self.rule.name == "published" and not self.supervised:
            figures["visible_step_size"] = visible_step
        return figures
