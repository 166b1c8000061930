"""From a call of fit, partial_fit or resume to the loop. Each model fills in the hooks at the bottom."""

import math
import os
import warnings
from abc import abstractmethod
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data.checks import Scan, check_weights, same_data
from fastrbm.data.feed import make_resident
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.devices import home_of, require_memory, resolve_device
from fastrbm.errors import TrainingWarning, check_choice, check_count, check_number, is_auto
from fastrbm.model import Model, check_features, check_same_columns
from fastrbm.ops import PRECISIONS
from fastrbm.ops.checks import MOST_ROWS, MOST_UNITS
from fastrbm.storage import check_writable
from fastrbm.training import monitor
from fastrbm.training.course import Course
from fastrbm.training.job import Job
from fastrbm.training.loop import Advance, Checkpoints, Loop
from fastrbm.training.ranks import Ranks, claim_device, join_ranks
from fastrbm.training.routes import STEPS_ROUTE, Routes
from fastrbm.training.undo import Undo
from fastrbm_kernels.precision import full_precision

Path = str | os.PathLike[str]


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**63:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


def meet(device: str | torch.device, distributed: bool, near: list[torch.device]) -> tuple[torch.device, Ranks]:
    if not distributed:
        return resolve_device(device, near), Ranks()
    claimed = claim_device(device, near)
    return claimed, join_ranks(claimed)


def checkpoints_for(save: Any, path: Path | None, seconds: float) -> Checkpoints | None:
    if path is None:
        return None
    check_number("checkpoint_seconds", seconds, "[0, inf]")
    check_writable(path)
    return Checkpoints(lambda: save(path), seconds)


class Trainable(Model):
    batch_size: int | str
    n_iter: int | str
    validation_fraction: float | str
    random_state: Any
    verbose: int
    distributed: bool

    _kept: tuple[str, ...]  # the tensors that make up "the best parameters"
    _divergence_cure: str

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: Path | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Trains from the start. Batches are drawn in proportion to `sample_weight`.

        `validation` rows are scored along the way, and the best parameters are kept. `checkpoint` is a file to save
        to every `checkpoint_seconds`, on Ctrl-C or SIGTERM, and at the end.
        """
        return self._fit(X, y, sample_weight, validation, checkpoints_for(self.save, checkpoint, checkpoint_seconds))

    @full_precision()
    def _fit(self, X: Any, y: Any, sample_weight: Any, validation: Any, checkpoints: Checkpoints | None) -> Self:
        job = self._job(X, y, sample_weight, validation, fresh=True)
        with Undo(self) as undo:
            course = self._begin(X, job)
            Loop(self, job, course, checkpoints, undo).run()
        self._diagnose(job, course)
        return self

    @full_precision()
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One shuffled pass over X, going on from where the model stands."""
        fresh = not self.__sklearn_is_fitted__()
        job = self._job(X, y, sample_weight, None, fresh, stream=True)
        with Undo(self) as undo:
            if fresh:
                course = self._begin(X, job, stream=True)
            else:
                course = self._course or self._plan(job, stream=True)
                self._take_up(job, course)
                course.batch_size = self._batch_size(job.rows, stream=True)
                monitor.forget_best(self, course)
            course.add_open_ended_epoch()
            self._course = course
            Loop(self, job, course, None, undo).run()
        return self

    def resume(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: Path | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Finishes an interrupted fit, given the same data. The result is that of an unbroken run, bit for bit."""
        return self._resume(X, y, sample_weight, validation, checkpoints_for(self.save, checkpoint, checkpoint_seconds))

    @full_precision()
    def _resume(self, X: Any, y: Any, sample_weight: Any, validation: Any, checkpoints: Checkpoints | None) -> Self:
        check_is_fitted(self)
        course = self._course
        if course is None or course.open_ended:
            raise ValueError("This model has no interrupted fit to resume; use fit or partial_fit.")
        if not is_auto(self.n_iter) and self.n_iter != course.epochs:
            raise ValueError(
                f"The fit was planned for {course.epochs} epochs; resume cannot change n_iter. Use partial_fit."
            )
        job = self._job(X, y, sample_weight, validation, fresh=False)
        if not same_data(job.fingerprint, course.fingerprint):
            raise ValueError(
                "These are not the data that the interrupted fit had. Pass the same rows in the same order, with the "
                "same weights, validation rows and shards; or use partial_fit to go on with new data."
            )
        with Undo(self) as undo:
            Loop(self, job, course, checkpoints, undo).run(resuming=True)
        self._diagnose(job, course)
        return self

    @property
    def route_(self) -> str | None:
        """The implementation that ran the latest training steps. None if the model does not know of any."""
        check_is_fitted(self)
        return self._facts.get(STEPS_ROUTE)

    def _check_settings(self) -> None:
        check_count("batch_size", self.batch_size, auto=True)
        check_count("n_iter", self.n_iter, auto=True)
        check_number("validation_fraction", self.validation_fraction, "[0, 0.5]", auto=True)
        check_choice("precision", self.precision, PRECISIONS)

    def _batch_size(self, rows: int, stream: bool = False) -> int:
        return min(self._auto_batch_size(rows, stream) if is_auto(self.batch_size) else int(self.batch_size), rows)

    def _memory(self, sources: list[Source], batch_size: int) -> dict[str, int]:
        """Bytes: W with its velocity or average, their last good copies and scratch; and a batch's activations."""
        visible, hidden = sources[0].width, self._hidden_width(sources)
        return {
            f"n_components ({hidden:,}) or the number of features ({visible:,})": 7 * 4 * visible * hidden,
            f"batch_size ({batch_size:,})": 6 * 4 * batch_size * (visible + hidden),
        }

    def _job(self, X: Any, y: Any, sample_weight: Any, validation: Any, fresh: bool, stream: bool = False) -> Job:
        """Every check, with no change to the model."""
        self._check_settings()
        device, ranks = meet(self.device, self.distributed, near=[device_of(X), *([] if fresh else self._devices())])
        with ranks.together():
            sources = self._open(X, y)
            held = [] if validation is None else self._open_validation(validation)
            widths = (sources[0].width, self._hidden_width(sources))
            if fresh:
                check_features(BaseEstimator(), X, sources[0], reset=True)
            else:
                check_features(self, X, sources[0])
                if widths[1] != self._place(near=device).weight.shape[1]:
                    raise ValueError(
                        f"The model's hidden units are not n_components={widths[1]}; set it to match, or call fit."
                    )
            if held:
                check_same_columns(X, validation[0] if isinstance(validation, tuple) else validation)
            if held and [s.width for s in held] != [s.width for s in sources]:
                raise ValueError(f"validation has {held[0].width} features, but X has {widths[0]}; they must match.")
            if max(widths) > MOST_UNITS:
                raise ValueError(f"A layer can have at most {MOST_UNITS:,} units; got {widths[0]:,} by {widths[1]:,}.")
            weights = check_weights(sample_weight, sources[0].rows)
            batch_size = self._batch_size(sources[0].rows)
            needs = self._memory(sources, batch_size)
            require_memory(device, needs)
            if batch_size > MOST_ROWS:
                raise ValueError(f"batch_size can be at most {MOST_ROWS:,}; got {batch_size:,}.")
            sources = [make_resident(source, device, sum(needs.values())) for source in sources]
            # A stream is never resumed, so only ranks need to tell its chunks apart.
            identify = not stream or ranks.size > 1
            scans = [
                Scan(source, device, weights, name, self._unit_interval, identify)
                for source, name in zip(sources, "Xy", strict=False)
            ]
            checked = scans + [Scan(source, device, None, "validation", self._unit_interval) for source in held]
        own = (widths, [value for scan in checked for value in scan.fingerprint], scans[0].rows, scans[0].weight)
        everyone = ranks.gather(own)
        if any(other[0] != widths for other in everyone):
            raise ValueError(f"The ranks' data differ in width: {[other[0] for other in everyone]}.")
        shared = all(same_data(everyone[0][1], other[1]) for other in everyone)
        distinct = everyone[:1] if shared else everyone
        summaries = [scan.summary(Ranks() if shared else ranks) for scan in scans]
        fingerprint, shards = [value for other in distinct for value in other[1]], [other[2:] for other in distinct]
        return Job(sources, summaries, held, weights, fingerprint, shards, device, ranks)

    def _plan(self, job: Job, stream: bool) -> Course:
        batch_size = self._batch_size(job.rows, stream)
        auto_epochs = self._auto_epochs(job, math.ceil(job.rows / batch_size))
        epochs = auto_epochs if is_auto(self.n_iter) else int(self.n_iter)
        seed = job.ranks.gather(seed_from(self.random_state))[0]
        course = Course(seed, batch_size, epochs, may_stop_early=is_auto(self.n_iter), fingerprint=job.fingerprint)
        if not stream and not job.validation:
            if not is_auto(self.validation_fraction):
                course.held_fraction = float(self.validation_fraction)
            elif course.may_stop_early:
                course.held_fraction = self._auto_held_fraction(job.rows, epochs)
                course.held_rows_return = course.held_fraction > 0
        course.holding = course.held_fraction > 0
        return course

    def _begin(self, X: Any, job: Job, stream: bool = False) -> Course:
        course = self._plan(job, stream)
        if self.__sklearn_is_fitted__():
            self.__dict__.pop("preprocessing", None)  # it described the earlier data
        self._tensors, self._facts = self._start(job, course)
        self._course = course
        self._given_gpu_data = home_of(X).type == "cuda"
        self._export()
        check_features(self, X, job.sources[0], reset=True)
        return course

    def _diagnose(self, job: Job, course: Course) -> None:
        summary, probe = job.summaries[0], job.probe(course)
        constant, idle = summary.constant.nonzero()[:, 0].tolist(), self._idle_units(probe[0])
        self._facts["diagnostics"] = {"constant_features": constant, "idle_units": idle}
        visible, hidden = self._tensors["weight"].shape
        findings = []
        if 4 * len(constant) > visible:
            findings.append(
                f"{len(constant)} of {visible} features are constant (see diagnostics_); consider dropping them."
            )
        if 2 * len(idle) > hidden:
            findings.append(f"{len(idle)} of {hidden} hidden units are dead or saturated. {self._divergence_cure}")
        if len(constant) < visible and self._worse_than_mean(job, probe):
            findings.append(f"The model ended worse than predicting the mean. {self._divergence_cure}")
        for finding in findings:
            warnings.warn(finding, TrainingWarning, stacklevel=5)

    def _open(self, X: Any, y: Any) -> list[Source]:
        return [open_source(X)]

    def _open_validation(self, validation: Any) -> list[Source]:
        return [open_source(validation, "validation")]

    def _hidden_width(self, sources: list[Source]) -> int:
        return int(self.n_components)

    def _auto_held_fraction(self, rows: int, epochs: int) -> float:
        return 0.0

    def _rows_in_flight(self, batch_size: int) -> int:
        return batch_size

    def _join_chains(self, ranks: Ranks) -> None:
        """Gives every rank the state that is shared out between them."""

    def _restart_from_kept(self) -> None:
        """The tensors in `_kept` have been set from outside the steps."""

    def _go_back_to(self, last_good: dict[str, Tensor]) -> None:
        """In place, so that whoever else holds these tensors has the good values too."""
        for name, tensor in last_good.items():
            self._tensors[name].copy_(tensor)

    def _export(self) -> None:
        """Brings the plain parameters up to date with the training state."""

    def _scored_rows(self, job: Job, course: Course) -> list[Tensor]:
        return [rows[: max(job.rows // 32, 256)] for rows in job.probe(course)]

    def _figures(self, job: Job, course: Course, training_score: float | None) -> dict[str, float]:
        """History that the steps do not log themselves."""
        return {}

    @property
    def _label(self) -> str:
        return "{} {}x{}".format(type(self).__name__, *self._tensors["weight"].shape)

    @property
    @abstractmethod
    def _products(self) -> int:
        """Matrix products in a step."""

    @abstractmethod
    def _auto_batch_size(self, rows: int, stream: bool) -> int: ...

    @abstractmethod
    def _auto_epochs(self, job: Job, steps_per_epoch: int) -> int: ...

    @abstractmethod
    def _start(self, job: Job, course: Course) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and facts of an untrained model."""

    @abstractmethod
    def _take_up(self, job: Job, course: Course) -> None:
        """Prepares a fitted model for more data."""

    @abstractmethod
    def _prepare(self, job: Job, course: Course, routes: Routes) -> Advance:
        """Chooses the routes. They check nothing, so the state is checked here."""

    @abstractmethod
    def _start_steps(self) -> list[str]:
        """Called before steps are queued. Names the tensors that must be copied for those steps to be taken back."""

    @abstractmethod
    def _epoch_figures(self, log_means: np.ndarray) -> dict[str, float]: ...

    @abstractmethod
    def _row_scores(self, rows: list[Tensor], training_rows: int) -> Tensor:
        """Quick, and higher is better."""

    @abstractmethod
    def _idle_units(self, rows: Tensor) -> list[int]: ...

    @abstractmethod
    def _worse_than_mean(self, job: Job, probe: list[Tensor]) -> bool: ...
