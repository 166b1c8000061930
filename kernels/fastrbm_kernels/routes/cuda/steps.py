"""Small-batch training of the ReLU RBM with W in the registers of the whole card: the launcher of steps.cu."""

import torch
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import ceil_div
from fastrbm_kernels.routes.cuda.rules import rule_constants, step_arguments
from fastrbm_kernels.routes.cuda.tiling import COUNTER_BYTES, MESSAGE_BYTES, Tiling, split_batches
from fastrbm_kernels.state import LOG_WIDTH, AdaptiveState, Rule

_GRID_SUMS = 5


def _scratch_bytes(tiling: Tiling, published: bool) -> int:
    """`Scratch` in steps.cu, which asserts this size."""
    visible, hidden = tiling.visible, tiling.hidden
    gradients, notes = (2, 3) if published else (1, 1)
    total = (1 + gradients) * tiling.weight_bytes + tiling.activation_bytes(visible)
    total += (1 + ceil_div(tiling.blocks, tiling.members)) * COUNTER_BYTES
    for layer in (visible, hidden):
        total += (2 + 2 * notes) * tiling.activation_bytes(layer) + tiling.vector_bytes(layer)
    total += hidden.parts * tiling.vector_bytes(visible) + 2 * tiling.vector_bytes(hidden)
    return total + 16 * ceil_div(_GRID_SUMS * tiling.blocks * MESSAGE_BYTES, 16)


class TiledSteps:
    """`adaptive_steps` of the tied RBM."""

    def __init__(self, job: Job, tiling: Tiling) -> None:
        assert isinstance(job.rule, Rule)
        published = job.rule.name == "published"
        self.most_rows = job.rows
        self.blocks = tiling.blocks
        self.shared_bytes = tiling.shared_bytes
        self.scratch_bytes = _scratch_bytes(tiling, published)
        self.kernel = tiling.kernel(
            "steps",
            operand=torch.bfloat16,
            data=job.visible_type,
            scratch_bytes=self.scratch_bytes,
            constants=rule_constants(published),
        )

    def __call__(
        self,
        data: Tensor,
        targets: None,
        order: Tensor,
        cooldown: Tensor,
        state: AdaptiveState,
        rule: Rule,
        all_reduce: None = None,
    ) -> Tensor:
        steps = cooldown.shape[0]
        log = cooldown.new_empty((steps, LOG_WIDTH))
        arguments = (
            *step_arguments(data, order, cooldown, state, rule, log),
            *split_batches(order.shape[0], steps, self.most_rows),
            loader.scratch(self.scratch_bytes, like=log),
        )
        loader.launch(self.kernel, self.blocks, self.shared_bytes, arguments)
        return log
