"""What goes on trial, and what can come of it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial
from typing import Protocol

import torch

from fastrbm_kernels.calls import StepsCall
from fastrbm_kernels.job import JUMPS, PASSES, Job
from fastrbm_kernels.route import Candidate, Operation
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker, capped
from fastrbm_kernels.trial.timing import Timing, time_steps

_TIMED_VALUES = 2**27


class Status(StrEnum):
    PASSED = "passed"
    REFUSED = "cannot do this job"
    WRONG = "gave a wrong result"
    FAILED = "raised an error"
    CRASHED = "crashed"
    HUNG = "hung"
    SLOW_BUILD = "was not built in time"
    NO_MEMORY = "had too little free memory"


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    timing: Timing | None = None

    @classmethod
    def of_error(cls, error: Exception) -> "Outcome":
        if isinstance(error, checks.Mismatch):
            return cls(Status.WRONG, str(error))
        if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "out of memory" in str(error):
            return cls(Status.NO_MEMORY)
        return cls(Status.FAILED, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")

    @property
    def is_fault(self) -> bool:
        """Whether it shows something broken, not just a busy machine."""
        return self.status in (Status.WRONG, Status.FAILED, Status.CRASHED, Status.HUNG)

    def __str__(self) -> str:
        return f"{self.status} ({self.detail})" if self.detail else str(self.status)


def attempt(action: Callable[[], Timing | None]) -> Outcome:
    try:
        return Outcome(Status.PASSED, timing=action())
    except Exception as error:
        return Outcome.of_error(error)


class Entrant(Protocol):
    """It is sent to a process of its own, which calls these in turn."""

    @property
    def name(self) -> str: ...

    def build(self) -> None:
        """Compiles and launches, without waiting for the device."""

    def check(self) -> None: ...

    def time(self) -> Timing: ...


@dataclass
class RouteEntrant:
    candidate: Candidate
    job: Job

    @property
    def name(self) -> str:
        return self.candidate.name

    @cached_property
    def operation(self) -> Operation:
        return self.candidate.prepare(self.job)

    def build(self) -> None:
        self.operation(*Maker(self.job).call(1, *checks.checked_sizes(self.job)))

    def check(self) -> None:
        checks.check(self.operation, self.job)

    def _call_of(self, steps: int) -> Callable[[], object]:
        rows, chains = (capped(self.job, count, _TIMED_VALUES) for count in (self.job.rows, self.job.chains))
        call = Maker(self.job).call(steps, rows, chains, ragged=False)
        if isinstance(call, StepsCall):
            call.cooldown.mul_(1e-3)  # a run that diverged would skip its updates, and seem faster
        return partial(self.operation, *call)

    def time(self) -> Timing:
        if self.job.operation in (PASSES, JUMPS):  # they have no steps to take many of
            single = self._call_of(1)
            return time_steps(lambda steps: lambda: [single() for _ in range(steps)], self.job.device)
        return time_steps(self._call_of, self.job.device)
