"""What the route's variants differ in."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.graph.noise import Thresholds
from fastrbm_kernels.routes.graph.replay import Function, replayed, worth_a_graph


@dataclass(frozen=True)
class Tools:
    job: Job
    thresholds: Thresholds
    compiles: bool  # whether torch.compile fuses what lies between the products
    captures: bool

    def fused(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step` takes a list of tensors with a row for each example or chain, and then anything else."""
        if not self.compiles:
            return step
        # torch.compile allows a code object only a few shapes, so each job gets a copy of its own.
        own = FunctionType(step.__code__.replace(), step.__globals__, step.__name__)
        compiled = torch.compile(own, fullgraph=True, dynamic=False, options={"deterministic": True})
        of_single_rows = max(self.job.rows, self.job.chains) == 1

        def run(by_row: list[Tensor], *rest: Any) -> Any:
            # One build serves every count of rows but 1, so the build that was checked is the one that runs.
            if not of_single_rows and any(len(tensor) == 1 for tensor in by_row):
                return step(by_row, *rest)
            by_row = [tensor.detach() for tensor in by_row]
            for tensor in by_row:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return compiled(by_row, *rest)

        return run

    def run(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        *,
        fixed: Sequence[Tensor],
        settings: Hashable,
        products: int,
    ) -> tuple[Tensor, ...]:
        """See replay.replayed. `products` counts those of one step."""
        if self.captures and worth_a_graph(self.job, products):
            return replayed(function, inputs, fixed, (self, settings))
        return function(*inputs)
