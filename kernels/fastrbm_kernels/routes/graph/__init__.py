"""cuBLAS's products and PyTorch's own kernels, many steps to a CUDA graph, with no wait for the device."""

from collections.abc import Callable
from typing import Any

import torch

from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, UPDATES, Card, Job
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.route import Operation, Route
from fastrbm_kernels.routes.graph import noise
from fastrbm_kernels.routes.graph.adaptive import AdaptivePasses, AdaptiveSteps
from fastrbm_kernels.routes.graph.gibbs import GibbsSweeps
from fastrbm_kernels.routes.graph.jumps import ModeJumps
from fastrbm_kernels.routes.graph.tools import Tools
from fastrbm_kernels.routes.graph.weighted import WeightedUpdates
from fastrbm_kernels.toolchain import triton_missing

_OPERATIONS: dict[str, Callable[[Tools], Operation]] = {
    PASSES: AdaptivePasses,
    STEPS: AdaptiveSteps,
    SWEEPS: GibbsSweeps,
    UPDATES: WeightedUpdates,
    JUMPS: ModeJumps,
}


class GraphRoute(Route):
    """Its variants:

    - "plain" needs no compiler but PyTorch's own NVRTC.
    - "compiled" has torch.compile fuse what lies between the products.
    - "uncaptured" uses neither a graph nor NVRTC, for where "plain" fails.
    """

    name = "graph"
    fallbacks = ("plain", "uncaptured")

    def unavailable(self, card: Card | None) -> str | None:
        return "it needs an NVIDIA GPU" if card is None else None

    def refuses(self, job: Job) -> str | None:
        return None if job.weight_type == torch.float32 else "it needs float32 parameters"

    def variants(self, job: Job) -> tuple[str, ...]:
        has_much_to_fuse = job.operation in (STEPS, UPDATES) or job.tempered
        can_compile = not (job.distributed or job.units) and triton_missing() is None
        return ("compiled", *self.fallbacks) if has_much_to_fuse and can_compile else self.fallbacks

    def start_seconds(self, variant: str) -> float:
        return 5.0 if variant == "compiled" else 0.0

    def prepare(self, job: Job, variant: str) -> Operation:
        on_gpu = job.device.type == "cuda"
        tools = Tools(
            job,
            thresholds=noise.in_one_kernel if on_gpu and variant != "uncaptured" else noise.in_plain_pytorch,
            compiles=variant == "compiled",
            captures=variant != "uncaptured",
        )
        operation = _OPERATIONS[job.operation](tools)

        def run(*arguments: Any) -> Any:
            with torch.cuda.device(job.device.index if on_gpu else -1), full_precision():
                return operation(*arguments)

        return run
