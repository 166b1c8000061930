"""The arguments of each operation, by name and in order."""

from typing import Any, NamedTuple

from torch import Tensor

from fastrbm_kernels.state import (
    AdaptiveState,
    AllReduce,
    Given,
    Parameters,
    Rule,
    Tempering,
    UpdateRule,
    WeightedState,
)


class PassesCall(NamedTuple):
    data: Tensor
    state: AdaptiveState
    rule: Rule


class StepsCall(NamedTuple):
    data: Tensor
    targets: Tensor | None
    order: Tensor
    cooldown: Tensor
    state: AdaptiveState
    rule: Rule
    all_reduce: AllReduce | None


class SweepsCall(NamedTuple):
    visible: Tensor
    hidden: Tensor
    parameters: Parameters
    rng: Tensor
    sweeps: int
    tempering: Tempering | None
    clamped: Tensor | None
    first_chain: int


class UpdatesCall(NamedTuple):
    data: Tensor
    order: Tensor
    rates: Tensor
    betas: Tensor
    state: WeightedState
    rule: UpdateRule
    first_chain: int
    all_reduce: AllReduce | None


class JumpsCall(NamedTuple):
    hidden: Tensor
    anchors: Tensor
    parameters: Parameters
    rng: Tensor
    scouts: int
    given: Given | None
    first_chain: int


Call = PassesCall | StepsCall | SweepsCall | UpdatesCall | JumpsCall


def single_steps(call: StepsCall | SweepsCall | UpdatesCall) -> list[Any]:
    """The same work on the same state, as a call for each step."""
    if isinstance(call, StepsCall):
        parts = zip(call.order.tensor_split(len(call.cooldown)), call.cooldown.split(1), strict=True)
        return [call._replace(order=order, cooldown=cooldown) for order, cooldown in parts]
    if isinstance(call, UpdatesCall):
        steps = zip(call.order.tensor_split(len(call.rates)), call.rates.split(1), call.betas.split(1), strict=True)
        return [call._replace(order=order, rates=rate, betas=beta) for order, rate, beta in steps]
    if call.tempering is None:
        return [call._replace(sweeps=1)] * call.sweeps
    ladder, base_bias = call.tempering
    return [
        call._replace(sweeps=1, tempering=Tempering(ladder[sweep : sweep + 2], base_bias))
        for sweep in range(call.sweeps)
    ]
