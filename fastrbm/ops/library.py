"""The torch.library operators, `torch.ops.fastrbm.*`: schema, checked implementation and fake."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.functional import pad

from fastrbm.ops import jobs
from fastrbm.ops.checks import check_distinct
from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Operation
from fastrbm_kernels.select import operation_for
from fastrbm_kernels.state import LOG_WIDTH, AdaptiveState, Parameters, Rule, Tempering, UpdateRule, WeightedState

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


def _gather(own: Any) -> list[Any]:
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def _operation(job: Job) -> Operation:
    if not job.distributed:
        return operation_for(job)
    # NCCL gathers objects on the current device.
    with torch.cuda.device(job.device.index if job.device.type == "cuda" else -1):
        return operation_for(job, _gather)


def _fake_passes(data: Tensor, state: Sequence[Tensor], *_: Any) -> tuple[Tensor, ...]:
    rows, (visible, hidden) = data.shape[0], state[0].shape
    return tuple(state[0].new_empty(shape) for shape in [(rows, hidden), (rows, visible), (rows, hidden), (2,), (2,)])


@_operator(
    f"(Tensor data, Tensor[] state, {_RULE}, bool highest) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fake_passes
)
def _adaptive_passes(data: Tensor, state: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    rule = Rule._make(settings[:-1])
    job = jobs.of_passes((data, *state), rule, settings[-1])
    return tuple(operation_for(job)(data, AdaptiveState._make(state), rule))


@_operator(
    f"(Tensor data, Tensor? targets, Tensor order, Tensor cooldown, Tensor(a!)[] state, {_RULE}, bool distributed,"
    " bool highest) -> Tensor",
    lambda data, targets, order, cooldown, *_: cooldown.new_empty(cooldown.shape[0], LOG_WIDTH),
)
def _adaptive_steps(
    data: Tensor, targets: Tensor | None, order: Tensor, cooldown: Tensor, state: list[Tensor], *settings: Any
) -> Tensor:
    rule = Rule._make(settings[:-2])
    job = jobs.of_steps((data, targets, order, cooldown, *state), rule, *settings[-2:])
    check_distinct(state)
    increment_version(state)
    all_reduce = dist.all_reduce if job.distributed else None
    return _operation(job)(data, targets, order.long(), cooldown, AdaptiveState._make(state), rule, all_reduce)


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
    written = (visible, hidden, rng)
    job = jobs.of_sweeps(
        (*written, inverse_temperatures, base_bias, clamped, *parameters), sweeps, first_chain, highest
    )
    check_distinct(written)
    increment_version(written)
    tempering = None
    if inverse_temperatures is not None and base_bias is not None:
        missing = job.visible + job.hidden - len(base_bias)
        tempering = Tempering(inverse_temperatures, pad(base_bias, (0, missing)) if missing else base_bias)
    return operation_for(job)(
        visible, hidden, Parameters._make(parameters), rng, sweeps, tempering, clamped, first_chain
    )


@_operator(
    "(Tensor data, Tensor order, Tensor rates, Tensor betas, Tensor(a!)[] state, int sweeps, float l1, float l2,"
    " bool centered, bool sampled_hidden, int first_chain, bool distributed, bool highest) -> Tensor",
    lambda data, order, rates, *_: rates.new_empty(rates.shape, dtype=torch.bool),
)
def _weighted_updates(
    data: Tensor, order: Tensor, rates: Tensor, betas: Tensor, state: list[Tensor], *settings: Any
) -> Tensor:
    rule, first_chain = UpdateRule._make(settings[:-3]), settings[-3]
    job = jobs.of_updates((data, order, rates, betas, *state), rule, *settings[-3:])
    check_distinct(state)
    increment_version(state)
    all_reduce = dist.all_reduce if job.distributed else None
    return _operation(job)(data, order.long(), rates, betas, WeightedState._make(state), rule, first_chain, all_reduce)
