"""The CPU's route: kernels in Numba, many steps to a call, on all the threads that PyTorch may use."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.route import Operation, Route

_MODULES = {PASSES: "adaptive", STEPS: "adaptive", SWEEPS: "gibbs", UPDATES: "weighted", JUMPS: "jumps"}


def _module(name: str) -> Any:
    """Imported when it is first needed, since Numba takes a while to load."""
    return import_module(f"{__name__}.{name}")


@cache
def moments_kernel() -> Callable[..., None] | None:
    """See moments.py. None where Numba does not work."""
    try:
        return _module("moments").add_moments
    except ImportError:
        return None


class CpuRoute(Route):
    name = "cpu"
    fallbacks = ("",)

    def unavailable(self, card: Card | None) -> str | None:
        if card is not None:
            return "the device is a GPU"
        return None if find_spec("numba") else "Numba is not installed"

    def refuses(self, job: Job) -> str | None:
        if job.device.type != "cpu":
            return "the device is a GPU"
        if job.weight_type != torch.float32:
            return "it needs float32 parameters"
        if torch.float16 in (job.visible_type, job.hidden_type) and job.rows and not _module("compiler").HAS_FP16:
            return "the processor cannot read fp16"
        if job.tempered and job.clamped:
            return "it cannot both temper and clamp"
        if job.operation == STEPS and job.distributed:
            return "its ReLU steps cannot stop to sum over the ranks"
        return None

    def prepare(self, job: Job, variant: str) -> Operation:
        return partial(getattr(_module(_MODULES[job.operation]), job.operation), job)
