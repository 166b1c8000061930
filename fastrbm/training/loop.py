"""The training loop of every learner. It queues launches, and waits for the device only now and then."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastrbm.data.feed import Feed, Segment
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import DivergenceError
from fastrbm.learners.learner import Learner, Stepper
from fastrbm.runtime import edits
from fastrbm.runtime.pacing import steps_between_waits
from fastrbm.training import diagnostics, validation
from fastrbm.training.progress import Progress
from fastrbm.training.signals import StopRequest, deferred_signals


@dataclass(frozen=True)
class Checkpoints:
    write: Callable[[], None]
    seconds: float


@dataclass
class Loop:
    learner: Learner
    stepper: Stepper
    data: TrainingSet
    progress: Progress
    checkpoints: Checkpoints | None
    on_good_steps: Callable[[], None]  # called whenever steps have been counted
    bar_label: str | None  # None for no progress bar

    _logs: list[Tensor] = field(default_factory=list)  # of queued steps, which `progress` does not count yet
    _last_good: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # what they change, and a copy from before
    _last_written: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """Until the end, a signal or an error. After any of them the learner holds its last good state."""
        hide_bar = self.bar_label is None or self.data.ranks.rank > 0
        bar = tqdm(desc=self.bar_label, unit=" steps", unit_scale=True, disable=hide_bar)
        with deferred_signals() as stop, bar, closing(self._feeds()) as feeds:
            try:
                for feed in feeds:
                    if self.progress.step == self.progress.steps_per_epoch:  # an earlier run failed while scoring
                        self._end_epoch(is_latest=True)
                    else:
                        self._last_good = [(tensor, tensor.clone()) for tensor in self.stepper.before_steps()]
                        for segment, fractions, steps_done in self._segments_until_a_wait(feed):
                            self._logs.append(self.stepper.advance(segment, fractions, steps_done))
                        self._count_queued_steps()
                    self._show(bar)
                    if self._checkpoint_or_stop(stop):
                        break
            except BaseException:
                self._go_back()
                raise
            finally:
                edits.recall(self.learner.parameters)
                self.learner.publish()
        edits.mark_as_trained(self.learner.parameters)

    def _feeds(self) -> Generator[Feed, None, None]:
        """The feed, again and again until the run ends. It is a new one once held-out rows rejoin."""
        progress = self.progress
        while not progress.finished:
            holding_out = progress.holding_out
            with closing(self.data.feed(progress)) as feed:
                progress.steps_per_epoch = feed.batching.steps
                while not progress.finished and progress.holding_out == holding_out:
                    yield feed

    def _segments_until_a_wait(self, feed: Feed) -> Iterator[tuple[Segment, np.ndarray, int]]:
        """Each with the fraction of training done at its steps, and the steps before it."""
        progress, data = self.progress, self.data
        interval = steps_between_waits(
            data.device, self.stepper.products, self.stepper.rows, data.visible * data.hidden
        )
        epoch, step, steps_done = progress.epoch, progress.step, progress.steps_done
        while True:
            segment = feed.segment(epoch, step, most_steps=interval - steps_done % interval)
            yield segment, progress.fractions(epoch, step, segment.steps), steps_done
            steps_done += segment.steps
            step = (step + segment.steps) % progress.steps_per_epoch
            epoch += step == 0
            check_is_due = step == 0 and validation.is_due(progress, epoch, steps_done)
            if check_is_due or steps_done % interval == 0 or epoch == progress.epochs:
                return

    def _fetch_log(self) -> np.ndarray:
        """One copy brings the queued steps' log and the parameters' extremes, for one wait."""
        log = torch.cat(self._logs)
        self._logs = []
        extremes = [end[None] for tensor in self.learner.model_tensors() for end in torch.aminmax(tensor)]
        values = torch.cat([log.flatten(), *extremes]).cpu().double().numpy()
        if not np.isfinite(values).all():
            raise DivergenceError(
                f"Training turned non-finite after step {self.progress.steps_done:,}, in epoch "
                f"{self.progress.epoch + 1}. The model keeps the last good parameters. {self.learner.divergence_cure}"
            )
        return values[: log.numel()].reshape(log.shape)

    def _count_queued_steps(self) -> None:
        progress = self.progress
        log = self._fetch_log()
        self._last_good = []
        self.on_good_steps()
        while len(log):
            part, log = np.split(log, [progress.steps_per_epoch - progress.step])
            progress.log_sums = (part.sum(0) + (progress.log_sums or 0)).tolist()
            progress.step += len(part)
            progress.steps_done += len(part)
            if progress.step == progress.steps_per_epoch:
                self._end_epoch(is_latest=not len(log))

    def _end_epoch(self, is_latest: bool) -> None:
        """Only the latest epoch can be scored, since the learner has already taken every queued step."""
        progress = self.progress
        figures = self.stepper.epoch_figures(np.array(progress.log_sums) / progress.step)
        if not (is_latest and validation.is_due(progress, progress.epoch + 1, progress.steps_done)):
            progress.end_epoch(figures)
            return
        self.learner.publish()
        check = validation.check(self.learner, self.data, progress)
        progress.end_epoch(figures | check.figures)
        validation.act_on(check, self.learner, self.data, progress, self.stepper)

    def _go_back(self) -> None:
        """In place, so that whoever else holds these tensors has the good values too."""
        for tensor, copy in self._last_good:
            tensor.copy_(copy)
        if self._last_good:
            self.stepper.after_going_back()

    def _show(self, bar: tqdm) -> None:
        progress = self.progress
        if bar.disable:
            return
        if not bar.total:  # a resumed run's earlier steps are not part of its rate
            bar.n = bar.initial = bar.last_print_n = progress.steps_done
        bar.total = progress.last_step
        bar.set_postfix({"epoch": progress.epoch, "error": progress.history.get("error", ["-"])[-1]}, refresh=False)
        bar.update(progress.steps_done - bar.n)

    def _checkpoint_or_stop(self, stop: StopRequest) -> bool:
        ranks, checkpoints = self.data.ranks, self.checkpoints
        signal_number = stop.number
        overdue = checkpoints is not None and time.monotonic() - self._last_written >= checkpoints.seconds
        if ranks.size > 1:
            signal_number, overdue = ranks.max(torch.tensor([signal_number, overdue], device=self.data.device)).tolist()
            stop.number = stop.number or signal_number
        if signal_number or overdue or self.progress.finished:
            self.stepper.join_ranks()
            fit_has_ended = self.progress.finished and not self.progress.open_ended
            if fit_has_ended:
                self.stepper.finish()
            if fit_has_ended or checkpoints is not None:
                self.learner.publish()
            if fit_has_ended:
                diagnostics.record(self.learner, self.stepper, self.data, self.progress)
            if checkpoints is not None:
                with ranks.together():
                    if ranks.rank == 0:
                        checkpoints.write()
                self._last_written = time.monotonic()
        return bool(signal_number)
