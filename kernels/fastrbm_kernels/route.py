"""The interface that every implementation of the operations has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from fastrbm_kernels.job import Card, Job

# Takes the arguments of the function in `reference/` that the job names, already checked, and does what it does.
Operation = Callable[..., Any]


class Route(ABC):
    """One way to run the operations. It holds no state, since trials send it to other processes.

    Whatever a route prepares gives the same bits each time, however the steps are split between calls. It works on
    the current stream of the job's device, whichever device is current.
    """

    name: str
    # Variants that are plain PyTorch, which cannot hang, best first. They need no process of their own for a trial.
    fallbacks: tuple[str, ...] = ()

    def unavailable(self, card: Card | None) -> str | None:
        """Why the route can do nothing at all on this card. This is quick, and imports no compiler."""
        return None

    @abstractmethod
    def refuses(self, job: Job) -> str | None:
        """Why the route, where it is available, cannot do this job."""

    def variants(self, job: Job) -> tuple[str, ...]:
        """Names for the ways in which it can do the job, the likeliest to be fastest first."""
        return ("",)

    def start_seconds(self, variant: str) -> float:
        """About how long each new process takes to load the variant, where that is long enough to matter."""
        return 0.0

    @abstractmethod
    def prepare(self, job: Job, variant: str) -> Operation:
        """Compiling may wait for the first call."""


class Candidate(NamedTuple):
    route: Route
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.route.name}/{self.variant}" if self.variant else self.route.name

    @property
    def is_fallback(self) -> bool:
        return self.variant in self.route.fallbacks

    @property
    def start_seconds(self) -> float:
        return self.route.start_seconds(self.variant)

    def prepare(self, job: Job) -> Operation:
        return self.route.prepare(job, self.variant)
