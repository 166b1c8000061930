"""What the two kernels of the ReLU RBM take alike: the constants of rules.cuh, and their first arguments."""

from torch import Tensor

from fastrbm_kernels import state as definitions
from fastrbm_kernels.routes.cuda.loader import Arguments, Constants
from fastrbm_kernels.state import AdaptiveState, Rule

_RULE_NAMES = ("BIAS_GAIN", "STEP_FRACTION", "LONGEST_MOVE", "MOST_MOMENTUM", "MOMENTUM_ROWS", "CENTRING_ROWS")
_LOG_NAMES = ("LOG_ERROR", "LOG_STEPS", "LOG_NUMERATORS", "LOG_DENOMINATORS", "LOG_WIDTH")


def rule_constants(published: bool) -> Constants:
    return ("PUBLISHED", int(published)), *((name, getattr(definitions, name)) for name in _RULE_NAMES + _LOG_NAMES)


def step_arguments(
    data: Tensor, order: Tensor, cooldown: Tensor, state: AdaptiveState, rule: Rule, log: Tensor
) -> Arguments:
    return (
        data,
        data.shape[0],
        order,
        cooldown,
        cooldown.shape[0],
        *state,
        *map(float, rule.slopes + rule.output_slopes),
        int(rule.name == "stable"),
        float(rule.constant_step),
        log,
    )
