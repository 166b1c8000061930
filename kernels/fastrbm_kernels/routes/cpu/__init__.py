"""The CPU's route: the reference, with a faster random stream and a cheaper Bernoulli update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrbm_kernels import reference
from fastrbm_kernels.job import PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.cpu.stream import HostStream
from fastrbm_kernels.routes.cpu.weighted import weighted_updates


def _check_order(data: Tensor, order: Tensor) -> None:
    """Here a look at the indices costs no wait, so a bad one can be an error."""
    for index in map(int, torch.aminmax(order)) if len(order) else ():
        if not 0 <= index < len(data):
            raise IndexError(f"order holds the index {index}, but data has {len(data)} rows.")


def _adaptive_steps(data: Tensor, targets: Tensor | None, order: Tensor, *rest: Any) -> Tensor:
    _check_order(data, order)
    return reference.adaptive_steps(data, targets, order, *rest)


def _weighted_updates(data: Tensor, order: Tensor, *rest: Any) -> Tensor:
    _check_order(data, order)
    return weighted_updates(data, order, *rest)


_OPERATIONS: dict[str, Operation] = {
    PASSES: reference.adaptive_passes,
    STEPS: _adaptive_steps,
    SWEEPS: partial(reference.gibbs_sweeps, stream_type=HostStream),
    UPDATES: _weighted_updates,
}


class CpuRoute(Route):
    name = "cpu"
    stream_type = HostStream
    fallbacks = ("",)

    def unavailable(self, card: Card | None) -> str | None:
        return None if card is None else "the device is a GPU"

    def refuses(self, job: Job) -> str | None:
        return None if job.device.type == "cpu" else "the device is a GPU"

    def prepare(self, job: Job, variant: str) -> Operation:
        return full_precision()(_OPERATIONS[job.operation])
