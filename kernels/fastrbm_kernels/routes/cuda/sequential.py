"""Per-sample training of the ReLU RBM with W in a cluster's registers: the launcher of sequential.cu."""

from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import SequentialLayout
from fastrbm_kernels.routes.cuda.loader import ELEMENTS, Constants, Kernel
from fastrbm_kernels.routes.cuda.rules import rule_constants, step_arguments
from fastrbm_kernels.state import LOG_WIDTH, AdaptiveState, Rule


class SequentialSteps:
    """`adaptive_steps` for batches of one row."""

    def __init__(self, job: Job, layout: SequentialLayout) -> None:
        assert isinstance(job.rule, Rule)
        constants: Constants = (
            ("VISIBLE", job.visible),
            ("HIDDEN", job.hidden),
            ("ROWS", layout.rows),
            ("COLUMNS", layout.columns),
            ("SHARED_BYTES", layout.shared_bytes),
            ("DATA", ELEMENTS[job.visible_type]),
            *rule_constants(published=job.rule.name == "published"),
        )
        self.kernel = Kernel("sequential", layout.threads, constants, cluster_blocks=layout.blocks)
        self.blocks = layout.blocks
        self.shared_bytes = layout.shared_bytes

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
        if order.shape != cooldown.shape:
            raise ValueError("This operation was prepared for batches of one row.")
        log = cooldown.new_empty((cooldown.shape[0], LOG_WIDTH))
        arguments = step_arguments(data, order, cooldown, state, rule, log)
        loader.launch(self.kernel, self.blocks, self.shared_bytes, arguments)
        return log
