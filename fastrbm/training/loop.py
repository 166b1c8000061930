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

from fastrbm.errors import DivergenceError
from fastrbm.training import monitor
from fastrbm.training.course import Course
from fastrbm.training.job import Job
from fastrbm.training.signals import StopRequest, deferred_signals

if TYPE_CHECKING:
    from fastrbm.training.trainable import Trainable


@dataclass(frozen=True)
class Checkpoints:
    write: Callable[[], None]
    seconds: float


def steps_between_waits(device: torch.device, products: int, rows: int, weights: int) -> int:
    """Aims at 50 ms on a GPU, for Ctrl-C and display watchdogs. A count, not a clock, so that ranks agree."""
    if device.type == "cuda":
        return max(int(0.05 / (products * (5e-6 + 2 * (rows + 64) * weights / 1e14))), 1)
    return max(int(0.2 / (products * (3e-5 + 2 * (rows + 16) * weights / 1e11))), 1)


class Loop:
    def __init__(self, model: "Trainable", job: Job, course: Course, checkpoints: Checkpoints | None) -> None:
        self.model, self.job, self.course, self.checkpoints = model, job, course, checkpoints
        self.queued: list[Tensor] = []  # logs of steps that the course does not count yet
        self.last_good: dict[str, Tensor] = {}
        self.last_written = time.monotonic()

    def run(self) -> None:
        model, course = self.model, self.course
        hidden = not model.verbose or self.job.ranks.rank > 0
        with deferred_signals() as stop, tqdm(desc=model._label, unit=" steps", unit_scale=True, disable=hidden) as bar:
            try:
                while not course.finished and self._run_with_one_feed(stop, bar):
                    pass
            except BaseException:
                best = {name: tensor for name, tensor in model._tensors.items() if name.startswith(monitor.BEST)}
                model._tensors = {**best, **self.last_good} if self.last_good else model._tensors
                raise
            finally:
                model._export()

    def _run_with_one_feed(self, stop: StopRequest, bar: tqdm) -> bool:
        """Until the run ends, or held-out rows rejoin it. False if it was asked to stop."""
        model, course, device = self.model, self.course, self.job.device
        holding, rows = course.holding, model._rows_in_flight(course.batch_size)
        interval = steps_between_waits(device, model._products, rows, model._tensors["weight"].numel())
        self._remember()
        with closing(self.job.feed(course)) as feed:
            while not course.finished and course.holding == holding:
                epoch, step, steps_done, waits = course.epoch, course.step, course.steps_done, False
                while not waits:
                    segment = feed.segment(epoch, step, interval - steps_done % interval)
                    fractions = course.fractions(epoch, step, segment.steps)
                    self.queued.append(model._advance(segment, fractions, steps_done, self.job.ranks))
                    steps_done, step = steps_done + segment.steps, (step + segment.steps) % course.steps_per_epoch
                    epoch += step == 0
                    due = step == 0 and monitor.is_due(course, epoch, steps_done)
                    waits = due or steps_done % interval == 0 or epoch == course.epochs
                self._settle(due)
                self._show(bar)
                if self._checkpoint_or_stop(stop):
                    return False
        return True

    def _remember(self) -> None:
        self.last_good = {}  # frees the old copy first
        tensors = self.model._tensors
        self.last_good = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(monitor.BEST)}

    def _settle(self, due: bool) -> None:
        """Waits for the queued steps, and counts them if all is finite."""
        model, course = self.model, self.course
        extremes = torch.stack([end for name in model._kept for end in torch.aminmax(model._tensors[name])])
        log, self.queued = torch.cat(self.queued).cpu().double().numpy(), []
        if not (np.isfinite(log).all() and extremes.isfinite().all()):
            raise DivergenceError(
                f"Training turned non-finite after step {course.steps_done:,}, in epoch {course.epoch + 1}. The model "
                f"keeps the last good parameters. {model._divergence_cure}"
            )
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
        self._remember()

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
