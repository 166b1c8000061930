"""Triton kernels that run many steps in one launch. Triton is imported when one is prepared, not here."""

import os
import shutil
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from fastrbm_kernels.job import PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.triton.plan import plan_triton

_MODULES = {PASSES: "adaptive", STEPS: "adaptive", SWEEPS: "gibbs", UPDATES: "weighted"}


class TritonRoute(Route):
    name = "triton"

    def unavailable(self, card: Card | None) -> str | None:
        if card is None or card.capability < 80:
            return "it needs an NVIDIA GPU of sm_80 or later"
        if find_spec("triton") is None:
            return "Triton is not installed"
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return "Triton needs a C compiler"
        if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
            return "Triton needs Python's C headers"
        return None

    def refuses(self, job: Job) -> str | None:
        return "its parameters are float32" if job.weight_type != torch.float32 else None

    def prepare(self, job: Job, variant: str) -> Operation:
        assert job.card is not None
        launch = getattr(import_module(f"{__name__}.{_MODULES[job.operation]}"), job.operation)
        plan = plan_triton(max(job.rows, job.chains), job.visible, job.hidden, job.highest, job.card)

        def run(*arguments: Any) -> Any:
            with torch.cuda.device(job.device.index if job.device.type == "cuda" else -1):
                return launch(*arguments, job.highest, plan)

        return run
