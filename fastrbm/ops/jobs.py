"""From an operator's arguments to its job, checking them on the way. A call like an earlier one skips the checks."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fastrbm.ops import checks
from fastrbm_kernels.job import Job, passes_job, steps_job, sweeps_job, updates_job
from fastrbm_kernels.state import AdaptiveState, Parameters, Rule, UpdateRule, WeightedState

# The operator's own tensors, of which optional ones may be None, and then those of the state.
Tensors = tuple[Any, ...]

_MOST_REMEMBERED = 1024
# Ranks must meet each new job together, so a distributed job's size cannot be that of one rank's share.
_RANK_ROWS = 1024


def _remembered(function: Callable[..., Job]) -> Callable[..., Job]:
    known: dict[Hashable, Job] = {}

    @wraps(function)
    def look_up(tensors: Tensors, *settings: Hashable) -> Job:
        looks = [None if t is None else (t.shape, t.dtype, t.device, t.is_contiguous()) for t in tensors]
        key = (*looks, *settings)
        job = known.get(key)
        if job is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            job = known[key] = function(tensors, *settings)
        return job

    return look_up


def _batch_rows(order: Tensor, schedule: Tensor, distributed: bool) -> int:
    return _RANK_ROWS if distributed else -(-len(order) // len(schedule))


@_remembered
def of_passes(tensors: Tensors, rule: Rule, highest: bool) -> Job:
    data, *state = tensors
    checks.check_state(AdaptiveState, state)
    checks.check_rule(rule)
    weight = state[0]
    checks.expect("data", data, (None, len(weight)), checks.DATA_TYPES, weight.device)
    if not 0 < len(data) <= checks.MOST_ROWS:
        raise ValueError(f"data must have from 1 to {checks.MOST_ROWS:,} rows; got {len(data)}.")
    return passes_job(weight, data.dtype, len(data), rule, highest)


@_remembered
def of_steps(tensors: Tensors, rule: Rule, distributed: bool, highest: bool) -> Job:
    data, targets, order, cooldown, *state = tensors
    checks.check_state(AdaptiveState, state)
    checks.check_rule(rule)
    weight = state[0]
    checks.check_batches(data, order, cooldown, "cooldown", weight, distributed)
    if targets is not None:
        checks.expect("targets", targets, (len(data), weight.shape[1]), checks.DATA_TYPES, weight.device)
    rows = _batch_rows(order, cooldown, distributed)
    target_type = None if targets is None else targets.dtype
    return steps_job(weight, data.dtype, rows, rule, highest, target_type=target_type, distributed=distributed)


@_remembered
def of_sweeps(tensors: Tensors, sweeps: int, first_chain: int, highest: bool) -> Job:
    visible, hidden, rng, ladder, base_bias, clamped, *parameters = tensors
    checks.check_state(Parameters, parameters)
    weight = parameters[0]
    checks.check_chains(hidden, rng, sweeps, first_chain, weight, shared=False)
    chains, device = len(hidden), weight.device
    checks.expect("visible", visible, (chains, len(weight)), checks.DATA_TYPES, device)
    if (ladder is None) != (base_bias is None):
        raise ValueError("Tempering needs both inverse_temperatures and base_bias.")
    if ladder is not None:
        checks.expect("inverse_temperatures", ladder, (sweeps + 1, chains), (weight.dtype,), device, contiguous=False)
        units = sum(weight.shape) if base_bias.numel() > len(weight) else len(weight)
        checks.expect("base_bias", base_bias, (units,), (weight.dtype,), device)
    if clamped is not None:
        checks.expect("clamped", clamped, (chains, len(weight)), (torch.bool,), device)
    return sweeps_job(
        weight, visible.dtype, hidden.dtype, chains, highest, tempered=ladder is not None, clamped=clamped is not None
    )


@_remembered
def of_updates(tensors: Tensors, rule: UpdateRule, first_chain: int, distributed: bool, highest: bool) -> Job:
    data, order, rates, betas, *members = tensors
    checks.check_state(WeightedState, members)
    checks.check_update_rule(rule)
    state = WeightedState._make(members)
    checks.check_batches(data, order, rates, "rates", state.weight, distributed)
    checks.expect("betas", betas, tuple(rates.shape), (rates.dtype,), rates.device)
    checks.check_chains(state.chains, state.rng, rule.sweeps, first_chain, state.weight, distributed)
    rows = _batch_rows(order, rates, distributed)
    chains = _RANK_ROWS if distributed else len(state.chains)
    return updates_job(
        state.weight, data.dtype, state.chains.dtype, rows, chains, rule, highest, distributed=distributed
    )
