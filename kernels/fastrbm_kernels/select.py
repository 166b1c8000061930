"""Which route serves a job: the fastest that has matched the reference on this card."""

import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Candidate, Operation, Route
from fastrbm_kernels.routes import ROUTES
from fastrbm_kernels.trial import verdicts

# Seconds for a job's trial. The longer one is for a route that the user pinned, and for a job of at least LONG_JOB.
USUAL_TRIAL, LONG_TRIAL, LONG_JOB = 20.0, 120.0, 1200.0
# A job with less of the first two in all takes no trial. Nor does one of unknown length with fewer weights.
SMALL_MULTIPLY_ADDS, SMALL_PRODUCTS, SMALL_WEIGHTS = 10**11, 10**6, 2**14

# Returns every rank's value, in order.
Gather = Callable[[Any], list[Any]]


class Choice(NamedTuple):
    name: str
    run: Operation


def pinned() -> str | None:
    """The route, or route/variant, that FASTRBM_ROUTE names."""
    return os.environ.get("FASTRBM_ROUTE") or None


def route_named(pin: str) -> Route:
    for route in ROUTES:
        if route.name == pin.partition("/")[0]:
            return route
    names = ", ".join(route.name for route in ROUTES)
    raise ValueError(f"FASTRBM_ROUTE is {pin!r}; set it to one of {names}, or unset it.")


def refusal(route: Route, job: Job) -> str | None:
    return route.unavailable(job.card) or route.refuses(job)


def candidates(job: Job) -> list[Candidate]:
    """Every route's first variant comes before any route's second, since a trial may not get to all. Fallbacks last."""
    placed = [
        (place, Candidate(route, variant))
        for route in ROUTES
        if not refusal(route, job)
        for place, variant in enumerate(route.variants(job))
    ]
    to_try = [candidate for _, candidate in sorted(placed, key=lambda pair: pair[0]) if not candidate.is_fallback]
    return to_try + [candidate for _, candidate in placed if candidate.is_fallback]


def _is_small(job: Job, planned_steps: int | None) -> bool:
    if planned_steps is None:
        return job.visible * job.hidden < SMALL_WEIGHTS
    return planned_steps * job.multiply_adds < SMALL_MULTIPLY_ADDS and planned_steps * job.products < SMALL_PRODUCTS


def _rough_seconds(job: Job, steps: int) -> float:
    """On a modest card's fallback. It is a count and not a measurement, so that one job always gets one trial."""
    return steps * (job.products * 15e-6 + job.multiply_adds / 1e13)


def _can_repay(candidate: Candidate, job: Job, planned_steps: int | None) -> bool:
    return planned_steps is None or 2 * candidate.start_seconds <= _rough_seconds(job, planned_steps)


def _fastest_first(job: Job, contenders: list[Candidate], planned_steps: int | None, seconds: float) -> list[Candidate]:
    """Those that pass their trial, and the first fallback that works."""
    entered = tuple(candidate for candidate in contenders if not candidate.is_fallback)
    if not entered:
        return contenders
    rival = next((each for each in contenders if each.is_fallback and verdicts.started(each, job)), None)
    outcomes = verdicts.outcomes_of(job, entered, rival, seconds)
    step_seconds = {}
    for candidate in (*entered, rival):
        if candidate and (timing := outcomes[candidate.name].timing):
            step_seconds[candidate] = timing.median + (candidate.start_seconds / planned_steps if planned_steps else 0)
    return sorted(step_seconds, key=step_seconds.__getitem__)


@lru_cache(maxsize=256)
def _ranking(job: Job, planned_steps: int | None, preferred: str | None, pin: str | None) -> dict[str, Candidate]:
    """The candidates that may serve, by name, best first."""
    if pin and (reason := route_named(pin).unavailable(job.card)):
        raise ValueError(f"FASTRBM_ROUTE={pin} cannot run on {job.device}: {reason}.")
    everyone = candidates(job)
    fallbacks = [candidate for candidate in everyone if candidate.is_fallback]
    worthwhile = [candidate for candidate in everyone if _can_repay(candidate, job, planned_steps)]

    wish = pin or preferred or ""
    asked = [candidate for candidate in everyone if candidate.name == wish]
    asked = asked or [candidate for candidate in worthwhile if candidate.route.name == wish.partition("/")[0]]
    is_long = (pin and asked) or _rough_seconds(job, planned_steps or 0) > LONG_JOB
    contenders = asked or (fallbacks if _is_small(job, planned_steps) else worthwhile)
    winners = _fastest_first(job, contenders, planned_steps, LONG_TRIAL if is_long else USUAL_TRIAL)
    return {candidate.name: candidate for candidate in (*winners, *fallbacks)}


def choose(
    job: Job, planned_steps: int | None = None, preferred: str | None = None, gather: Gather | None = None
) -> Choice:
    """The operation that serves this job. The first time on a card, that may take a trial.

    Args:
        planned_steps: How many steps or sweeps will be asked of it in all, if known. It limits what a trial may cost.
        preferred: An earlier choice's name, which serves again if it is right on this card.
        gather: With it, all ranks call this together and get the same route.
    """
    gather = gather or (lambda own: [own])
    ranking = _ranking(job, planned_steps, preferred, pinned())
    for name in gather(list(ranking))[0]:
        operation = verdicts.started(ranking[name], job) if name in ranking else None
        if all(gather(operation is not None)) and operation is not None:
            return Choice(name, operation)
    raise AssertionError("The reference serves every job.")


@cache
def _standing_choice(job: Job, pin: str | None, gather: Gather | None) -> Operation:
    return choose(job, gather=gather).run


def operation_for(job: Job, gather: Gather | None = None) -> Operation:
    """`choose`, for a caller that asks at every call. Ranks talk only at the first."""
    return _standing_choice(job, pinned(), gather)


def forget() -> None:
    """Drops what this process remembers of its choices. The records on disk stay."""
    _standing_choice.cache_clear()
    _ranking.cache_clear()
    verdicts.forget()
