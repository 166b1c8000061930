"""The operations as plain equations in PyTorch, never tuned. Every route is checked against them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastrbm_kernels.job import Job
from fastrbm_kernels.reference.adaptive import adaptive_passes, adaptive_steps
from fastrbm_kernels.reference.gibbs import gibbs_sweeps
from fastrbm_kernels.reference.jumps import mode_jumps
from fastrbm_kernels.reference.weighted import weighted_updates


def for_job(job: Job) -> Callable[..., Any]:
    """The job's operation, for its kinds of unit."""
    options: dict[str, Any] = {"units": job.units} if job.units else {}
    return partial(globals()[job.operation], **options, **({"fills": True} if job.fills else {}))


__all__ = ["for_job", "adaptive_passes", "adaptive_steps", "gibbs_sweeps", "mode_jumps", "weighted_updates"]
