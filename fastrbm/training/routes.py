"""The routes of one run of the loop: the same on every rank, and named in the model's file."""

from dataclasses import dataclass
from typing import Any

from fastrbm.training.ranks import Ranks
from fastrbm_kernels import select
from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Operation

# Their names among a model's facts.
STEPS_ROUTE, TEMPERING_ROUTE = "route", "tempering_route"


@dataclass(frozen=True)
class Routes:
    facts: dict[str, Any]
    ranks: Ranks
    resuming: bool

    def choose(self, fact: str, job: Job, planned_steps: int | None) -> Operation:
        """Every rank must call this, with the same counts. Routes round differently, so a resumed run keeps its own."""
        choice = select.choose(
            job,
            planned_steps=planned_steps,
            preferred=self.facts.get(fact) if self.resuming else None,
            gather=self.ranks.gather,
        )
        self.facts[fact] = choice.name
        return choice.run
