"""CUDA C++ kernels that keep W on the chip. CuPy is imported at the first launch, not here."""

from importlib.util import find_spec

import torch

from fastrbm_kernels.job import STEPS, SWEEPS, Card, Job
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.cuda.layouts import plan_resident, plan_sequential
from fastrbm_kernels.routes.cuda.resident import resident_sweeps
from fastrbm_kernels.routes.cuda.sequential import sequential_steps


class CudaRoute(Route):
    name = "cuda"

    def unavailable(self, card: Card | None) -> str | None:
        if card is None:
            return "it needs an NVIDIA GPU"
        return None if find_spec("cupy") else "CuPy is not installed (fastrbm's cu12 or cu13 extra)"

    def refuses(self, job: Job) -> str | None:
        assert job.card is not None
        if job.weight_type != torch.float32 or torch.float64 in (job.visible_type, job.hidden_type):
            return "it takes no float64"
        if job.operation == STEPS and job.rows == 1 and job.hidden_type is None and not job.distributed:
            return None if plan_sequential(job.visible, job.hidden, job.card) else "W does not fit on the chip"
        if (
            job.operation == SWEEPS
            and job.visible_type == torch.bool
            and not (job.tempered or job.clamped or job.highest)
        ):
            return (
                None if plan_resident(job.chains, job.visible, job.hidden, job.card) else "W does not fit on the chip"
            )
        return "it has no kernel for this"

    def prepare(self, job: Job, variant: str) -> Operation:
        assert job.card is not None
        if job.operation == STEPS:
            layout = plan_sequential(job.visible, job.hidden, job.card)
            return lambda data, _, order, cooldown, state, rule, __: sequential_steps(
                data, order, cooldown, state, rule, layout
            )
        team = plan_resident(job.chains, job.visible, job.hidden, job.card)

        def sweep(visible, hidden, parameters, rng, sweeps, tempering, clamped, first_chain):
            resident_sweeps(visible, hidden, parameters, rng, sweeps, first_chain, team)
            return rng.new_empty(0, dtype=torch.float64)

        return sweep
