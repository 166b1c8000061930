"""The plain equations as a route: for float64, and the last resort everywhere."""

from typing import Any

from fastrbm_kernels import reference
from fastrbm_kernels.calls import StepsCall, UpdatesCall
from fastrbm_kernels.job import STEPS, UPDATES, Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.reference.batches import check_order
from fastrbm_kernels.route import Operation, Route


class ReferenceRoute(Route):
    name = "reference"
    fallbacks = ("",)

    def refuses(self, job: Job) -> None:
        return None

    def prepare(self, job: Job, variant: str) -> Operation:
        operation = full_precision()(reference.for_job(job))
        if job.card is not None or job.device.type != "cpu" or job.operation not in (STEPS, UPDATES):
            return operation

        def checked(*arguments: Any) -> Any:
            call = StepsCall(*arguments) if job.operation == STEPS else UpdatesCall(*arguments)
            check_order(call.order, call.data)
            return operation(*call)

        return checked
