"""CUDA C++ kernels that keep W on the chip. CuPy is imported at the first launch, not here."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.cuda.layouts import plan_resident, plan_sequential
from fastrbm_kernels.routes.cuda.resident import ResidentSweeps
from fastrbm_kernels.routes.cuda.sequential import SequentialSteps
from fastrbm_kernels.routes.cuda.steps import TiledSteps
from fastrbm_kernels.routes.cuda.tiling import Tiling, plan_tiling
from fastrbm_kernels.routes.cuda.updates import SweptUpdates, TiledUpdates
from fastrbm_kernels.state import UpdateRule

# The variants that fit the card, by name, the likeliest to be fastest first.
Variants = dict[str, Callable[[], Operation]]

# With more rows than these, the products are large enough for a library's, and scratch memory grows large.
_MOST_ROWS, _MOST_CHAINS = 1024, 16384
# From this many chain sweeps an update, resident.cu may save more than its launches cost.
_MANY_CHAIN_SWEEPS = 4096


def _tilings(job: Job, card: Card) -> dict[str, Tiling]:
    """Teams that take 16 rows at a time read less of the activations, and those that take 32 less of W."""
    rows = max(job.rows, job.chains)
    sizes = (16,) if rows <= 16 else (16, 32) if rows <= 128 else (32, 16)
    plan = partial(plan_tiling, rows, job.visible, job.hidden, card, keep_inputs=job.operation == STEPS)
    return {f"rows{size}": tiling for size in sizes if (tiling := plan(chunk_rows=size))}


def _step_variants(job: Job, card: Card) -> Variants:
    if job.rows == 1 and (layout := plan_sequential(job.visible, job.hidden, card)):
        return {"sequential": partial(SequentialSteps, job, layout)}
    return {name: partial(TiledSteps, job, tiling) for name, tiling in _tilings(job, card).items()}


def _sweep_variants(job: Job, card: Card) -> Variants:
    assert job.hidden_type is not None
    if not (layout := plan_resident(job.chains, job.visible, job.hidden, card)):
        return {}
    sweeps = partial(ResidentSweeps, layout, visible=job.visible, hidden=job.hidden, hidden_type=job.hidden_type)
    return {"resident": sweeps}


def _update_variants(job: Job, card: Card) -> Variants:
    assert isinstance(job.rule, UpdateRule)
    tilings = _tilings(job, card)
    variants: Variants = {name: partial(TiledUpdates, job, tiling) for name, tiling in tilings.items()}
    has_many_sweeps = job.rule.sweeps > 1 and job.rule.sweeps * job.chains >= _MANY_CHAIN_SWEEPS
    if tilings and has_many_sweeps and (layout := plan_resident(job.chains, job.hidden, job.visible, card)):
        return {"resident": partial(SweptUpdates, job, next(iter(tilings.values())), layout), **variants}
    return variants


def _variants(job: Job) -> Variants:
    assert job.card is not None
    return {STEPS: _step_variants, SWEEPS: _sweep_variants, UPDATES: _update_variants}[job.operation](job, job.card)


def _missing_kernel(job: Job) -> str | None:
    """Why no kernel does this kind of work, whatever the card."""
    if torch.float64 in (job.weight_type, job.visible_type, job.hidden_type):
        return "it takes no float64"
    if job.units or job.fills:
        return "its visible units are binary, and none may be missing"
    if job.distributed:
        return "a launch cannot stop to sum over the ranks"
    if job.operation in (PASSES, JUMPS):
        return f"it has no kernel for {job.operation}"
    if job.operation == STEPS and job.hidden_type is not None:
        return "it has no kernel for a supervised layer"
    if job.tempered or job.clamped:
        return "its sweeps are neither tempered nor clamped"
    if job.chains and (job.visible_type if job.operation == SWEEPS else job.hidden_type) != torch.bool:
        return "it keeps chains as bits, so they must start as bool"
    if job.operation == STEPS and job.rows > _MOST_ROWS:
        return f"its steps take at most {_MOST_ROWS:,} rows"
    if job.operation == UPDATES and max(job.rows, job.chains) > _MOST_CHAINS:
        return f"its updates take at most {_MOST_CHAINS:,} rows and chains"
    return None


class CudaRoute(Route):
    name = "cuda"

    def unavailable(self, card: Card | None) -> str | None:
        if card is None:
            return "it needs an NVIDIA GPU"
        return None if find_spec("cupy") else "CuPy is not installed (fastrbm's cu12 or cu13 extra)"

    def refuses(self, job: Job) -> str | None:
        assert job.card is not None
        if reason := _missing_kernel(job):
            return reason
        variants = _variants(job)
        if "sequential" in variants:  # the one kernel that is fp32 throughout
            return None
        if job.highest:
            return "its products have 16-bit operands"
        if job.card.capability < 80:
            return "its products need sm_80 or later"
        return None if variants else "W does not fit on the chip"

    def variants(self, job: Job) -> tuple[str, ...]:
        return tuple(_variants(job))

    def prepare(self, job: Job, variant: str) -> Operation:
        return _variants(job)[variant]()
