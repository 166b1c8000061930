"""Which route serves a job."""

import os
from typing import Any, NamedTuple

from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Candidate, Operation
from fastrbm_kernels.routes import ROUTES


class Choice(NamedTuple):
    name: str
    run: Operation


def choose(job: Job, planned_steps: int | None = None, preferred: str | None = None, gather: Any = None) -> Choice:
    pinned = os.environ.get("FASTRBM_ROUTE")
    routes = sorted(ROUTES, key=lambda route: (route.name != pinned, route.name not in ("cpu", "graph", "reference")))
    route = next(route for route in routes if not (route.unavailable(job.card) or route.refuses(job)))
    candidate = Candidate(route, route.variants(job)[0])
    return Choice(candidate.name, candidate.prepare(job))
