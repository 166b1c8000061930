"""Per-sample training of the ReLU RBM with W in a cluster's registers: the launcher of sequential.cu."""

import torch
from torch import Tensor

from fastrbm_kernels import state as definitions
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import SequentialLayout
from fastrbm_kernels.routes.cuda.loader import ELEMENTS, Kernel
from fastrbm_kernels.state import LOG_WIDTH, AdaptiveState, Rule

_RULE_NAMES = ("BIAS_GAIN", "STEP_FRACTION", "LONGEST_MOVE", "CENTRING_ROWS")
_LOG_NAMES = ("LOG_ERROR", "LOG_STEPS", "LOG_NUMERATORS", "LOG_DENOMINATORS", "LOG_WIDTH")
_SHARED_CONSTANTS = tuple((name, getattr(definitions, name)) for name in _RULE_NAMES + _LOG_NAMES)


def sequential_kernel(visible: int, hidden: int, dtype: torch.dtype, rule: Rule, layout: SequentialLayout) -> Kernel:
    constants = (
        ("VISIBLE", visible),
        ("HIDDEN", hidden),
        ("ROWS", layout.rows),
        ("COLUMNS", layout.columns),
        ("SHARED_BYTES", layout.shared_bytes),
        ("DATA", ELEMENTS[dtype]),
        ("PUBLISHED", int(rule.name == "published")),
    )
    return Kernel("sequential", layout.threads, constants + _SHARED_CONSTANTS, cluster_blocks=layout.blocks)


def sequential_steps(
    data: Tensor, order: Tensor, cooldown: Tensor, state: AdaptiveState, rule: Rule, layout: SequentialLayout
) -> Tensor:
    """Takes one step on each row that `order` names, in one launch, and returns their log.

    An index outside the data counts as a row of NaN. A step whose error is not finite is logged and changes nothing.
    """
    visible, hidden = state.weight.shape
    log = state.weight.new_empty(len(order), LOG_WIDTH)
    loader.launch(
        sequential_kernel(visible, hidden, data.dtype, rule, layout),
        layout.blocks,
        layout.shared_bytes,
        (
            *(data, len(data), order, cooldown.float(), len(order)),
            *state,
            *map(float, rule.slopes + rule.output_slopes),
            *(rule.name == "stable", float(rule.constant_step), log),
        ),
    )
    return log
