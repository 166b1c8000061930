"""The plain equations as a route: for float64 on a GPU, and the last resort everywhere."""

from fastrbm_kernels import reference
from fastrbm_kernels.job import Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.route import Operation, Route


class ReferenceRoute(Route):
    name = "reference"
    fallbacks = ("",)

    def refuses(self, job: Job) -> None:
        return None

    def prepare(self, job: Job, variant: str) -> Operation:
        return full_precision()(getattr(reference, job.operation))
