"""The torch.library operators, `torch.ops.fastrbm.*`: schema, checked implementation and fake."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastrbm.ops import checks
from fastrbm_kernels import job, select
from fastrbm_kernels.state import (
    LOG_WIDTH,
    AdaptiveState,
    AllReduce,
    Parameters,
    Rule,
    Tempering,
    UpdateRule,
    WeightedState,
)

_library = torch.library.Library("fastrbm", "DEF")
_RULE = (
    "str rule, float positive_slope, float negative_slope, bool linear_output, float constant_step, float target_scale"
)


def _operator(signature: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Library.impl costs a fraction of custom_op's host time, and these operators have no gradient to offer."""

    def register(function: Callable[..., Any]) -> None:
        name = function.__name__.lstrip("_")
        _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fastrbm::{name}", fake, lib=_library)

    return register


def _all_reduce(distributed: bool) -> AllReduce | None:
    return torch.distributed.all_reduce if distributed else None


def _fake_passes(data: Tensor, state: Sequence[Tensor], *_: Any) -> tuple[Tensor, ...]:
    rows, (visible, hidden) = data.shape[0], state[0].shape
    return tuple(state[0].new_empty(shape) for shape in [(rows, hidden), (rows, visible), (rows, hidden), (2,), (2,)])


@_operator(
    f"(Tensor data, Tensor[] state, {_RULE}, bool highest) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fake_passes
)
def _adaptive_passes(data: Tensor, state: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    rule, highest = Rule(*settings[:-1]), settings[-1]
    checks.check_state(AdaptiveState, state)
    checks.check_rule(rule)
    checks.expect("data", data, (None, len(state[0])), checks.DATA_TYPES, state[0].device)
    if not 0 < len(data) <= checks.MOST_ROWS:
        raise ValueError(f"data must have from 1 to {checks.MOST_ROWS:,} rows; got {len(data)}.")
    return tuple(
        select.choose(job.passes_job(state[0], data.dtype, len(data), rule, highest)).run(
            data, AdaptiveState(*state), rule
        )
    )


@_operator(
    f"(Tensor data, Tensor? targets, Tensor order, Tensor cooldown, Tensor(a!)[] state, {_RULE}, bool distributed,"
    " bool highest) -> Tensor",
    lambda data, targets, order, cooldown, *_: cooldown.new_empty(cooldown.shape[0], LOG_WIDTH),
)
def _adaptive_steps(
    data: Tensor, targets: Tensor | None, order: Tensor, cooldown: Tensor, state: list[Tensor], *settings: Any
) -> Tensor:
    rule, (distributed, highest) = Rule(*settings[:-2]), settings[-2:]
    checks.check_state(AdaptiveState, state)
    checks.check_rule(rule)
    checks.check_batches(data, order, cooldown, "cooldown", state[0], distributed)
    if targets is not None:
        checks.expect("targets", targets, (len(data), state[0].shape[1]), checks.DATA_TYPES, data.device)
    increment_version(state)
    all_reduce = _all_reduce(distributed)
    return select.choose(
        job.steps_job(
            state[0],
            data.dtype,
            -(-len(order) // len(cooldown)),
            rule,
            highest,
            target_type=None if targets is None else targets.dtype,
            distributed=distributed,
        )
    ).run(data, targets, order.long(), cooldown, AdaptiveState(*state), rule, all_reduce)


def _fake_sweeps(visible: Tensor, hidden: Tensor, rng: Tensor, parameters: Any, ladder: Any, *_: Any) -> Tensor:
    return visible.new_empty(0 if ladder is None else visible.shape[0], dtype=torch.float64)


@_operator(
    "(Tensor(a!) visible, Tensor(b!) hidden, Tensor(c!) rng, Tensor[] parameters, Tensor? inverse_temperatures,"
    " Tensor? base_bias, Tensor? clamped, int sweeps, int first_chain, bool highest) -> Tensor",
    _fake_sweeps,
)
def _gibbs_sweeps(
    visible: Tensor,
    hidden: Tensor,
    rng: Tensor,
    parameters: list[Tensor],
    inverse_temperatures: Tensor | None,
    base_bias: Tensor | None,
    clamped: Tensor | None,
    sweeps: int,
    first_chain: int,
    highest: bool,
) -> Tensor:
    checks.check_state(Parameters, parameters)
    weight, tempering = parameters[0], None
    checks.check_chains(hidden, rng, sweeps, first_chain, weight, shared=False)
    shape, device = (hidden.shape[0], weight.shape[0]), weight.device
    checks.expect("visible", visible, shape, checks.DATA_TYPES, device)
    checks.check_distinct((visible, hidden, rng))
    if (inverse_temperatures is None) != (base_bias is None):
        raise ValueError("Tempering needs both inverse_temperatures and base_bias.")
    if inverse_temperatures is not None and base_bias is not None:
        checks.expect(
            "inverse_temperatures", inverse_temperatures, (sweeps + 1, shape[0]), (weight.dtype,), device, False
        )
        checks.expect("base_bias", base_bias, shape[1:], (weight.dtype,), device)
        tempering = Tempering(inverse_temperatures, base_bias)
    if clamped is not None:
        checks.expect("clamped", clamped, shape, (torch.bool,), device)
    increment_version((visible, hidden, rng))
    model = Parameters(*parameters)
    return select.choose(
        job.sweeps_job(
            weight,
            visible.dtype,
            hidden.dtype,
            len(visible),
            highest,
            tempered=tempering is not None,
            clamped=clamped is not None,
        )
    ).run(visible, hidden, model, rng, sweeps, tempering, clamped, first_chain)


@_operator(
    "(Tensor data, Tensor order, Tensor rates, Tensor betas, Tensor(a!)[] state, int sweeps, float l1, float l2,"
    " bool centered, bool sampled_hidden, int first_chain, bool distributed, bool highest) -> Tensor",
    lambda data, order, rates, *_: rates.new_empty(rates.shape, dtype=torch.bool),
)
def _weighted_updates(
    data: Tensor, order: Tensor, rates: Tensor, betas: Tensor, state: list[Tensor], *settings: Any
) -> Tensor:
    rule, (first_chain, distributed, highest) = UpdateRule(*settings[:-3]), settings[-3:]
    checks.check_state(WeightedState, state)
    checks.check_update_rule(rule)
    model = WeightedState(*state)
    checks.check_batches(data, order, rates, "rates", model.weight, distributed)
    checks.expect("betas", betas, tuple(rates.shape), (rates.dtype,), rates.device)
    checks.check_chains(model.chains, model.rng, rule.sweeps, first_chain, model.weight, distributed)
    increment_version(state)
    all_reduce = _all_reduce(distributed)
    return select.choose(
        job.updates_job(
            model.weight,
            data.dtype,
            model.chains.dtype,
            -(-len(order) // len(rates)),
            len(model.chains),
            rule,
            highest,
            distributed=distributed,
        )
    ).run(data, order.long(), rates, betas, model, rule, first_chain, all_reduce)
