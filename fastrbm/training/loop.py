"""The training loop of every model. It queues launches, and waits for the device only now and then."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastrbm import edits
from fastrbm.data.feed import Segment
from fastrbm.errors import DivergenceError
from fastrbm.pacing import steps_between_waits
from fastrbm.training import monitor
from fastrbm.training.course import Course
from fastrbm.training.job import Job
from fastrbm.training.routes import Routes
from fastrbm.training.signals import StopRequest, deferred_signals
from fastrbm.training.undo import Undo
from fastrbm_kernels.state import Parameters

if TYPE_CHECKING:
    from fastrbm.training.trainable import Trainable

# Queues a segment's steps, given the fraction of training done at each and the steps so far. Returns a log row a step.
Advance = Callable[[Segment, np.ndarray, int], Tensor]


@dataclass(frozen=True)
class Checkpoints:
    write: Callable[[], None]
    seconds: float


class Loop:
    def __init__(
        self, model: "Trainable", job: Job, course: Course, checkpoints: Checkpoints | None, undo: Undo
    ) -> None:
        self.model, self.job, self.course, self.checkpoints = model, job, course, checkpoints
        self.undo = undo
        self.queued: list[Tensor] = []  # logs of steps that the course does not count yet
        self.last_good: dict[str, Tensor] = {}  # what those steps change, as it was before them
        self.last_written = time.monotonic()

    def run(self, resuming: bool = False) -> None:
        model, course = self.model, self.course
        if course.finished:
            return
        # Choosing a route can take seconds, in which Ctrl-C must not be held back.
        advance = model._prepare(self.job, course, Routes(model._facts, self.job.ranks, resuming))
        hidden = not model.verbose or self.job.ranks.rank > 0
        with deferred_signals() as stop, tqdm(desc=model._label, unit=" steps", unit_scale=True, disable=hidden) as bar:
            try:
                while not course.finished and self._run_with_one_feed(advance, stop, bar):
                    pass
            except BaseException:
                model._go_back_to(self.last_good)
                raise
            finally:
                edits.recall(model._tensors[name] for name in Parameters._fields)
                model._export()
        edits.mark_as_trained(model._tensors[name] for name in Parameters._fields)

    def _run_with_one_feed(self, advance: Advance, stop: StopRequest, bar: tqdm) -> bool:
        """Until the run ends, or held-out rows rejoin it. False if it was asked to stop."""
        model, course, device = self.model, self.course, self.job.device
        holding, rows = course.holding, model._rows_in_flight(course.batch_size)
        interval = steps_between_waits(device, model._products, rows, model._tensors["weight"].numel())
        with closing(self.job.feed(course)) as feed:
            while not course.finished and course.holding == holding:
                self.last_good = {name: model._tensors[name].clone() for name in model._start_steps()}
                epoch, step, steps_done, waits = course.epoch, course.step, course.steps_done, False
                while not waits:
                    segment = feed.segment(epoch, step, interval - steps_done % interval)
                    fractions = course.fractions(epoch, step, segment.steps)
                    self.queued.append(advance(segment, fractions, steps_done))
                    steps_done, step = steps_done + segment.steps, (step + segment.steps) % course.steps_per_epoch
                    epoch += step == 0
                    due = step == 0 and monitor.is_due(course, epoch, steps_done)
                    waits = due or steps_done % interval == 0 or epoch == course.epochs
                self._settle(due)
                self._show(bar)
                if self._checkpoint_or_stop(stop):
                    return False
        return True

    def _fetch_log(self) -> np.ndarray | None:
        """The queued steps' log, or None if it or a parameter is not finite. One copy brings both, for one wait."""
        log = torch.cat(self.queued)
        self.queued = []
        extremes = [end[None] for name in self.model._kept for end in torch.aminmax(self.model._tensors[name])]
        values = torch.cat([log.flatten(), *extremes]).cpu().double().numpy()
        return values[: log.numel()].reshape(log.shape) if np.isfinite(values).all() else None

    def _settle(self, due: bool) -> None:
        """Waits for the queued steps, and counts them if all is finite."""
        model, course = self.model, self.course
        log = self._fetch_log()
        if log is None:
            raise DivergenceError(
                f"Training turned non-finite after step {course.steps_done:,}, in epoch {course.epoch + 1}. The model "
                f"keeps the last good parameters. {model._divergence_cure}"
            )
        self.last_good = {}
        self.undo.commit()
        while len(log):
            part, log = np.split(log, [course.steps_per_epoch - course.step])
            course.log_sums = (part.sum(0) + (course.log_sums or 0)).tolist()
            course.step, course.steps_done = course.step + len(part), course.steps_done + len(part)
            if course.step == course.steps_per_epoch:
                means = model._epoch_figures(np.array(course.log_sums) / course.step)
                if due and not len(log):
                    model._export()
                    latest = monitor.check(model, self.job, course)
                    course.record(means | latest.figures)
                    monitor.act_on(latest, model, course)
                else:
                    course.record(means)

    def _show(self, bar: tqdm) -> None:
        course = self.course
        if not bar.disable:
            if not bar.total:  # a resumed run's earlier steps are not part of its rate
                bar.n = bar.initial = bar.last_print_n = course.steps_done
            bar.total = course.last_step
            bar.set_postfix({"epoch": course.epoch, "error": course.history.get("error", ["-"])[-1]}, refresh=False)
            bar.update(course.steps_done - bar.n)

    def _checkpoint_or_stop(self, stop: StopRequest) -> bool:
        ranks, course, checkpoints = self.job.ranks, self.course, self.checkpoints
        number, overdue = stop.number, bool(checkpoints and time.monotonic() - self.last_written >= checkpoints.seconds)
        if ranks.size > 1:
            number, overdue = ranks.max(torch.tensor([number, overdue], device=self.job.device)).tolist()
            stop.number = stop.number or number
        if number or overdue or course.finished:
            self.model._join_chains(ranks)
            if checkpoints is not None:
                self.model._export()
                with ranks.together():
                    if ranks.rank == 0:
                        checkpoints.write()
                self.last_written = time.monotonic()
        return bool(number)
