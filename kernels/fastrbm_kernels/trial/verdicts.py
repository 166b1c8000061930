"""What is known of a candidate on this card: from the record, or else from a trial that is then recorded."""

import logging
import warnings
from functools import lru_cache

from fastrbm_kernels.cache import cache_folder
from fastrbm_kernels.errors import RouteWarning
from fastrbm_kernels.job import Job
from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.route import Candidate, Operation
from fastrbm_kernels.routes import ROUTES
from fastrbm_kernels.trial.entrant import Outcome, RouteEntrant, Status, attempt
from fastrbm_kernels.trial.processes import run_trial
from fastrbm_kernels.trial.record import Record

# Of a trial's time, this much goes to the fallback's check and timing, and to loading the winner.
_OWN_SECONDS = 3.0


def _warn(job: Job, outcomes: dict[str, Outcome]) -> None:
    """A slow build is worth a word only if no other candidate came through."""
    faults = [f"{name} {outcome}" for name, outcome in outcomes.items() if outcome.is_fault]
    late = [name for name, outcome in outcomes.items() if outcome.status == Status.SLOW_BUILD]
    if faults:
        shape = job.size.replace(" × ", "x")
        message = (
            f"On this card, for {job}: {'; '.join(faults)}. Another route serves, and results are not affected. "
            f"Please report this with the output of `fastrbm check --json --shape {shape}`. "
            f"Delete {cache_folder()} to try again."
        )
    elif late and not any(outcome.status == Status.PASSED for outcome in outcomes.values()):
        message = (
            f"For {job}, {', '.join(late)} took too long to build, so a route that may be slower serves. "
            f"FASTRBM_ROUTE={late[0].partition('/')[0]} allows more time."
        )
    else:
        return
    warnings.warn(message, RouteWarning, stacklevel=2)


def _sample_of(job: Job) -> Job:
    """A fallback runs the same code at every size, so one small check serves them all."""
    units = job.units and Mixed(gaussian=3 * bool(job.units.gaussian), binary=5, groups=(3, 3, 21))
    rows, chains = job.rows if job.rows <= 1 else 64, 64 * bool(job.chains)
    return job._replace(visible=units.width if units else 203, hidden=101, rows=rows, chains=chains, units=units)


@lru_cache(maxsize=256)
def _fallback_is_right(candidate: Candidate, sample: Job) -> bool:
    record = Record(sample, seconds=0)
    outcomes = record.read()
    if candidate.name not in outcomes:
        outcomes[candidate.name] = attempt(RouteEntrant(candidate, sample).check)
        with record.locked():
            record.write(outcomes)
        _warn(sample, {candidate.name: outcomes[candidate.name]})
    # A check that found no memory says nothing against plain PyTorch.
    return not outcomes[candidate.name].is_fault


@lru_cache(maxsize=256)
def started(candidate: Candidate, job: Job) -> Operation | None:
    """The operation of a fallback, or of a candidate that passed its trial. None if it does not work here."""
    entrant = RouteEntrant(candidate, job)
    if job.card is None or candidate.route.name == "reference":
        try:
            return entrant.operation
        except ImportError as error:  # as when Numba is too old for NumPy
            message = f"The {candidate.name} route cannot be loaded, so a far slower one serves: {error}"
            warnings.warn(message, RouteWarning, stacklevel=2)
            return None
    if candidate.is_fallback:
        return entrant.operation if _fallback_is_right(candidate, _sample_of(job)) else None
    # A launch on made-up rows shows any trouble with loading it before the user's state is touched.
    outcome = attempt(entrant.build)
    _warn(job, {candidate.name: outcome})
    return entrant.operation if outcome.status == Status.PASSED else None


@lru_cache(maxsize=256)
def outcomes_of(
    job: Job, entered: tuple[Candidate, ...], rival: Candidate | None, seconds: float
) -> dict[str, Outcome]:
    """Tries those that the record lacks, within `seconds`. `rival` is a fallback to time beside them."""
    record = Record(job, seconds)
    outcomes = record.read()
    if all(candidate.name in outcomes for candidate in (*entered, rival) if candidate):
        return outcomes
    with record.locked():
        outcomes, new = record.read(), {}
        if untried := [RouteEntrant(candidate, job) for candidate in entered if candidate.name not in outcomes]:
            notice = "fastrbm: checking and timing kernels for %s, once for this card (up to %d s)."
            logging.getLogger("fastrbm").warning(notice, job, seconds)
            new = run_trial(job, untried, seconds - _OWN_SECONDS)
        outcomes |= new
        if rival and rival.name not in outcomes:
            outcomes[rival.name] = attempt(RouteEntrant(rival, job).time)
        refusals = {route.name: route.refuses(job) for route in ROUTES if not route.unavailable(job.card)}
        record.write(outcomes | {name: Outcome(Status.REFUSED, why) for name, why in refusals.items() if why})
    _warn(job, new)
    return outcomes


def forget() -> None:
    for function in (outcomes_of, started, _fallback_is_right):
        function.cache_clear()
