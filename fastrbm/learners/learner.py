"""What the training loop needs of a rule. A rule is three small classes.

- `Settings` are what the user asked for, with the defaults that depend on the data.
- A `Learner` is the state, which files and pickles hold.
- A `Stepper` moves that state during one run of the loop, on the routes chosen for that run.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.feed import Segment
from fastrbm.data.timeline import Timeline
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import check_choice, check_count, check_number, is_auto
from fastrbm.inference.layer import Layer
from fastrbm.ops import PRECISIONS
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels import select
from fastrbm_kernels.job import Job
from fastrbm_kernels.state import Parameters


class Run(NamedTuple):
    """One call of fit, partial_fit or resume."""

    data: TrainingSet
    timeline: Timeline
    resuming: bool = False

    def choose_route(self, job: Job, earlier: str | None, planned_steps: int | None) -> select.Choice:
        """All ranks call this, with the same job. Routes round differently, so a resumed run keeps its own."""
        preferred = earlier if self.resuming else None
        return select.choose(job, planned_steps=planned_steps, preferred=preferred, gather=self.data.ranks.gather)


@dataclass(frozen=True)
class Settings(ABC):
    """The fields have the names of the estimator's parameters. An impossible value raises ValueError."""

    unit_interval: ClassVar[bool] = False  # whether the data must lie in [0, 1]
    takes_missing: ClassVar[bool] = False  # whether they may hold NaN

    batch_size: int | str
    n_iter: int | str
    validation_fraction: float | str
    precision: str

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, auto=True)
        check_count("n_iter", self.n_iter, auto=True)
        check_number("validation_fraction", self.validation_fraction, "[0, 0.5]", auto=True)
        check_choice("precision", self.precision, PRECISIONS)

    def batch_size_for(self, rows: int, stream: bool = False) -> int:
        return min(self.auto_batch_size(rows, stream) if is_auto(self.batch_size) else int(self.batch_size), rows)

    def memory(self, visible: int, hidden: int, batch_size: int) -> dict[str, int]:
        """Bytes, by the setting to lower: W with its velocity or average, their copies and scratch; and a batch."""
        return {
            f"n_components ({hidden:,}) or the number of features ({visible:,})": 7 * 4 * visible * hidden,
            f"batch_size ({batch_size:,})": 6 * 4 * batch_size * (visible + hidden),
        }

    def auto_held_fraction(self, data: TrainingSet, epochs: int) -> float:
        return 0.0

    @abstractmethod
    def auto_batch_size(self, rows: int, stream: bool) -> int: ...

    @abstractmethod
    def auto_epochs(self, data: TrainingSet, steps_per_epoch: int) -> int: ...

    @abstractmethod
    def new_learner(self, run: Run) -> "Learner":
        """Untrained, for these data."""

    @abstractmethod
    def learner_with(self, parameters: Parameters) -> "Learner":
        """With these parameters, and no knowledge of any data."""


class Stepper(ABC):
    # A step's cost, from which the loop decides how often to wait for the device.
    products: int
    rows: int
    # The last share of the schedule that a good model cannot do without, if there is one.
    settling_share = 0.0

    @abstractmethod
    def before_steps(self) -> list[Tensor]:
        """Called before steps are queued. Returns the tensors to copy, for those steps to be taken back."""

    @abstractmethod
    def advance(self, segment: Segment, fractions: np.ndarray, steps_done: int) -> Tensor:
        """Queues the segment's steps, given the fraction of training done at each. Returns a row of log for each."""

    @abstractmethod
    def epoch_figures(self, log_means: np.ndarray) -> dict[str, float]:
        """An epoch's history, from the mean of its rows of log."""

    @property
    def can_resist_memorising(self) -> bool:
        return False

    def resist_memorising(self, memorised: float) -> None:  # noqa: B027 (optional)
        """Most of what training gains has stopped carrying over to validation rows: so much of the score, by now."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """Called once a fit has taken its last step, and the ranks have been joined."""

    def diagnostics(self) -> dict[str, Any]:
        """What there is to say of a finished fit, beyond its features and units."""
        return {}

    def after_going_back(self) -> None:  # noqa: B027 (optional)
        """Those tensors have been put back after a failure."""

    def join_ranks(self) -> None:  # noqa: B027 (optional)
        """Gives every rank the state that is shared out between them."""


@dataclass(eq=False)
class Learner(ABC):
    """Only a stepper writes to a tensor in place. All else replaces fields, so a shallow copy is a snapshot."""

    divergence_cure: ClassVar[str]

    parameters: Parameters  # in the data's own units
    route: str | None = None  # of the latest steps

    @property
    @abstractmethod
    def layer(self) -> Layer: ...

    @abstractmethod
    def assign(self, parameters: Parameters) -> Self:
        """A learner with a user's parameters. It keeps the training state if that still fits their shapes."""

    @abstractmethod
    def was_edited(self, tolerance: float = 0.0) -> bool:
        """Whether `parameters` differ from what training left, by more than this share of their size."""

    @abstractmethod
    def continue_with(self, settings: Any, run: Run) -> None:
        """Prepares for more data, under settings that may have changed."""

    @abstractmethod
    def stepper(self, settings: Any, run: Run) -> Stepper:
        """Chooses the routes. They check nothing, so the state is checked here."""

    @abstractmethod
    def publish(self) -> None:
        """Brings `parameters`, and whatever describes them, up to date after steps."""

    @abstractmethod
    def model_tensors(self) -> list[Tensor]:
        """The part of the state that is the model, and so is kept as "the best parameters"."""

    def restore(self, model_tensors: list[Tensor]) -> None:
        for tensor, earlier in zip(self.model_tensors(), model_tensors, strict=True):
            tensor.copy_(earlier)

    @abstractmethod
    def row_scores(self, rows: list[Tensor], training_rows: int, care: int = 1) -> Tensor:
        """For the inputs, then any targets. Quick, and higher is better. `care` multiplies an estimate's work."""

    def figures(self, run: Run, training_score: float | None) -> dict[str, float]:
        """History that the steps do not log themselves."""
        return {}

    def idle_units(self, rows: Tensor) -> list[int]:
        return self.layer.idle_units(rows)

    @abstractmethod
    def is_worse_than_the_mean(self, run: Run) -> bool: ...


def same_shapes(first: Parameters, second: Parameters) -> bool:
    return all(one.shape == other.shape for one, other in zip(first, second, strict=True))


def random_weight(run: Run, deviation: float) -> Tensor:
    """Drawn on the host, so that every device and rank starts alike."""
    random = generator(run.timeline.seed, Purpose.START)
    weight = random.standard_normal((run.data.visible, run.data.hidden), np.float32)
    return torch.from_numpy(weight).mul_(deviation).to(run.data.device)
