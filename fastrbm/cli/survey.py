"""`fastrbm check`: every route's checks and timings on this device, beside the baselines."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastrbm.runtime.devices import require_memory
from fastrbm_kernels.baseline.entries import WORKS, BaselineEntrant, compiled, products
from fastrbm_kernels.job import Job, passes_job, steps_job, sweeps_job, updates_job
from fastrbm_kernels.select import candidates
from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial.entrant import Entrant, Outcome, RouteEntrant, Status, attempt
from fastrbm_kernels.trial.processes import run_trial

Row = dict[str, Any]
BASELINES = ("compiled", "products")


class Case(NamedTuple):
    work: str
    rows: int
    visible: int = 784
    hidden: int = 500

    def job(self, device: torch.device) -> Job:
        weight = torch.empty((), device=device).expand(self.visible, self.hidden)
        fp32, rows = torch.float32, self.rows
        if self.work.endswith("sweep"):
            return sweeps_job(weight, torch.bool, torch.bool, rows, False, tempered=self.work == "tempered sweep")
        if self.work.startswith("PCD"):
            return updates_job(weight, fp32, torch.bool, rows, rows, UpdateRule(int(self.work[4:])), False)
        if self.work == "ReLU passes":
            return passes_job(weight, fp32, rows, Rule(), False)
        rule = Rule("published" if self.work == "published step" else "stable")
        return steps_job(weight, fp32, rows, rule, False, target_type=fp32 if self.work == "layer's step" else None)


_MAIN = [Case("ReLU step", 128), Case("PCD-1", 128), Case("sweep", 128), Case("ReLU step", 1)]
_LARGE = [Case("ReLU step", 1024), Case("sweep", 2048), Case("sweep", 65536), Case("ReLU step", 4096, 3072, 1024)]
_OTHER = [Case(work, 128) for work in ("PCD-4", "tempered sweep", "published step", "layer's step", "ReLU passes")]


def cases_for(device: torch.device, shapes: Sequence[tuple[int, int, int]]) -> list[Case]:
    """The most used come first, since time may run out."""
    if not shapes:
        return _MAIN + _LARGE * (device.type == "cuda") + _OTHER
    for rows, visible, hidden in shapes:
        require_memory(device, {"--shape": 4 * (24 * visible * hidden + 24 * rows * (visible + hidden))})
    return [Case(work, *shape) for shape in shapes for work in ("ReLU step", "PCD-1", "sweep")]


def _checked_and_timed(entrant: Entrant) -> Outcome:
    checked = attempt(entrant.check)
    return attempt(entrant.time) if checked.status == Status.PASSED else checked


def _outcomes(work: str, job: Job, seconds: float) -> dict[str, Outcome]:
    """Plain PyTorch runs in this process, and all that needs a compiler in one of its own."""
    routes = [RouteEntrant(candidate, job) for candidate in candidates(job)]
    here: list[Entrant] = [entrant for entrant in routes if entrant.candidate.is_fallback]
    apart: list[Entrant] = [entrant for entrant in routes if not entrant.candidate.is_fallback]
    if work in WORKS:
        apart.insert(0, BaselineEntrant(compiled, work, job))
        here.append(BaselineEntrant(products, work, job))
    deadline = time.monotonic() + seconds
    outcomes = {entrant.name: _checked_and_timed(entrant) for entrant in here}
    return outcomes | (run_trial(job, apart, max(deadline - time.monotonic(), 0)) if apart else {})


def _winner(job: Job, outcomes: dict[str, Outcome]) -> str | None:
    """The route that a long job would get. Of the fallbacks, only the first that is right competes."""
    passed = [candidate for candidate in candidates(job) if outcomes[candidate.name].timing]
    fallbacks = [candidate for candidate in passed if candidate.is_fallback]
    names = [candidate.name for candidate in passed if candidate not in fallbacks[1:]]
    return min(names, key=lambda name: outcomes[name].timing or (), default=None)


def _rows(work: str, job: Job, outcomes: dict[str, Outcome]) -> list[Row]:
    """The winner's row comes first once more, under the name "fastrbm"."""
    rows = []
    for name, outcome in outcomes.items():
        row: Row = {"work": work, "size": job.size, "contestant": name}
        if outcome.timing:
            row |= {figure: float(f"{seconds:.4g}") for figure, seconds in outcome.timing._asdict().items()}
        else:
            row |= {"value": str(outcome), "fault": outcome.is_fault and name not in BASELINES}
        rows.append(row)
    rows.sort(key=lambda row: (row["contestant"] in BASELINES, row.get("median", torch.inf)))
    winner = _winner(job, outcomes)
    return [{**row, "contestant": "fastrbm", "route": winner} for row in rows if row["contestant"] == winner] + rows


def survey(device: torch.device, cases: Sequence[Case], seconds: float) -> Iterator[list[Row]]:
    """The rows of each case in turn. Those that there is no time for say so."""
    deadline = time.monotonic() + seconds
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        for done, case in enumerate(cases):
            job, left = case.job(device), deadline - time.monotonic()
            if left <= 0:
                yield [{"work": case.work, "size": job.size, "contestant": "all", "value": "left out for lack of time"}]
                continue
            # Early cases may take more than their share, since they fill the compilers' caches for later ones.
            yield _rows(case.work, job, _outcomes(case.work, job, min(left, 3 * left / (len(cases) - done))))


def table(rows: list[Row]) -> str:
    """One case: each contestant's time for a step, and how many times as fast as the compiled baseline it is."""
    baseline = next((row.get("median") for row in rows if row["contestant"] == "compiled"), None)
    lines = [f"{rows[0]['work']}, {rows[0]['size']}"]
    for row in rows:
        if row["contestant"] == "fastrbm":
            continue
        result = row.get("value") or f"{row['median'] * 1e6:10,.1f} µs"
        if "median" in row and baseline:
            result += f"  {baseline / row['median']:6.2f}× compiled"
        if "median" in row and row["contestant"] not in BASELINES:
            result += "  right" + ", wins" * (row["contestant"] == rows[0].get("route"))
        lines.append(f"  {row['contestant']:<20}{result}")
    return "\n".join(lines)
