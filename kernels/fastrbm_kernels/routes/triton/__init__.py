"""Triton kernels that run many steps in one launch. Triton is imported when one is prepared, not here."""

from importlib import import_module

import torch

from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.triton.plan import MOST_CODES, Plan, plan_for, slots_a_column, variants_for
from fastrbm_kernels.toolchain import triton_missing

_OPERATIONS = {
    PASSES: ("adaptive", "AdaptivePasses"),
    STEPS: ("adaptive", "AdaptiveSteps"),
    SWEEPS: ("gibbs", "GibbsSweeps"),
    UPDATES: ("weighted", "WeightedUpdates"),
    JUMPS: ("jumps", "ModeJumps"),
}
# Row numbers, and offsets within a tile, are 32-bit.
_MOST_UNITS, _MOST_ROWS = 2**23, 2**30


class TritonRoute(Route):
    name = "triton"

    def unavailable(self, card: Card | None) -> str | None:
        if card is None or card.capability < 80:
            return "it needs an NVIDIA GPU of sm_80 or later"
        return triton_missing()

    def refuses(self, job: Job) -> str | None:
        if job.operation == JUMPS and job.clamped:
            return "its jumps take no known values"
        if job.fills:
            return "its updates take no missing cells"
        if job.units and job.operation == JUMPS:
            return "its jumps are for binary units"
        if job.units and slots_a_column(job.units) > MOST_CODES:
            return f"it takes at most {MOST_CODES} categories in a column"
        if job.weight_type != torch.float32:
            return "its parameters are float32"
        if max(job.visible, job.hidden) > _MOST_UNITS or max(job.rows, job.chains) > _MOST_ROWS:
            return f"it takes at most {_MOST_UNITS:,} units a layer and {_MOST_ROWS:,} rows"
        if not variants_for(job):
            return "the card has too little shared memory"
        return None

    def variants(self, job: Job) -> tuple[str, ...]:
        return variants_for(job)

    def prepare(self, job: Job, variant: str) -> Operation:
        return prepare_with(job, plan_for(job, variant))


def prepare_with(job: Job, plan: Plan) -> Operation:
    module, name = _OPERATIONS[job.operation]
    return getattr(import_module(f"{__name__}.{module}"), name)(job, plan)
