"""Sends each operation to the CUDA, Triton or plain-PyTorch implementation. Arguments are already checked."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastrbm_kernels.plan import Card, Plan, plan_triton
from fastrbm_kernels.reference import adaptive, gibbs, weighted
from fastrbm_kernels.reference.precision import full_precision
from fastrbm_kernels.reference.random import HostStream, PhiloxStream, StreamType
from fastrbm_kernels.state import (
    AdaptiveState,
    AllReduce,
    Parameters,
    Passes,
    Rule,
    Tempering,
    UpdateRule,
    WeightedState,
)

ROUTES = ("reference", "triton", "cuda")
# Triton's interpreter runs programs one after another, so only a grid of one can pass a barrier.
_INTERPRETER = Card(capability=90, multiprocessors=1, shared_memory=232448)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Card(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)


@cache
def _triton_serves(device: torch.device) -> bool:
    if find_spec("triton") is None:
        return False
    if device.type == "cuda":
        return torch.version.hip is None and card_of(device).capability >= 80
    return bool(import_module("triton").knobs.runtime.interpret)


@cache
def _module(name: str) -> ModuleType:
    """Triton and CuPy are imported only by a route that needs them."""
    return import_module(f"fastrbm_kernels.{name}")


def route_for(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The CUDA C++ kernels have yet to pass their tests on a GPU, so only FASTRBM_ROUTE=cuda selects them."""
    asked = os.environ.get("FASTRBM_ROUTE")
    if asked and asked not in ROUTES:
        raise ValueError(f"FASTRBM_ROUTE is {asked!r}; set it to one of {', '.join(ROUTES)}, or unset it.")
    if asked == "reference" or dtype == torch.float64:
        return "reference"
    if not asked:
        return "triton" if device.type == "cuda" and _triton_serves(device) else "reference"
    if not _triton_serves(device):
        raise ValueError(f"FASTRBM_ROUTE={asked} needs Triton and a GPU of sm_80 or later, but the device is {device}.")
    if asked == "cuda" and not _module("cuda.loader").available():
        raise ValueError("FASTRBM_ROUTE=cuda needs CuPy: install fastrbm's cu12 or cu13 extra.")
    return asked


def _on(device: torch.device) -> AbstractContextManager:
    """Triton and CuPy launch on the current device, whichever device the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _plan(rows: int, weight: Tensor, highest: bool) -> Plan:
    return plan_triton(max(rows, 1), *weight.shape, highest, card_of(weight.device))


def _stream_type(device: torch.device) -> StreamType:
    return HostStream if device.type == "cpu" else PhiloxStream


def _resident_sweeps(weight: Tensor, highest: bool, *states: Tensor) -> Callable[..., None] | None:
    chains = len(states[0])
    if highest or not chains or any(tensor.dtype == torch.float64 for tensor in states):
        return None
    layout = _module("cuda.layouts").plan_resident(chains, *weight.shape, card_of(weight.device))
    return layout and (lambda *arguments: _module("cuda.resident").resident_sweeps(*arguments, layout))


def adaptive_steps(
    data: Tensor,
    targets: Tensor | None,
    order: Tensor,
    cooldown: Tensor,
    state: AdaptiveState,
    rule: Rule,
    all_reduce: AllReduce | None,
    highest: bool,
) -> Tensor:
    weight, rows = state.weight, -(-order.shape[0] // cooldown.shape[0])
    route = route_for(weight.device, weight.dtype)
    if route == "reference":
        with full_precision():
            return adaptive.adaptive_steps(data, targets, order, cooldown, state, rule, all_reduce)
    with _on(weight.device):
        per_sample = order.shape[0] == cooldown.shape[0] and targets is None and all_reduce is None
        if route == "cuda" and per_sample and data.dtype != torch.float64:
            layout = _module("cuda.layouts").plan_sequential(*weight.shape, card_of(weight.device))
            if layout is not None:
                return _module("cuda.sequential").sequential_steps(data, order.long(), cooldown, state, rule, layout)
        plan = _plan(rows, weight, highest)
        return _module("adaptive").adaptive_steps(
            data, targets, order, cooldown, state, rule, all_reduce, highest, plan
        )


def adaptive_passes(data: Tensor, state: AdaptiveState, rule: Rule, highest: bool) -> Passes:
    weight = state.weight
    if route_for(weight.device, weight.dtype) == "reference":
        with full_precision():
            return adaptive.adaptive_passes(data, state, rule)
    with _on(weight.device):
        return _module("adaptive").adaptive_passes(data, state, rule, highest, _plan(data.shape[0], weight, highest))


def gibbs_sweeps(
    visible: Tensor,
    hidden: Tensor,
    parameters: Parameters,
    rng: Tensor,
    sweeps: int,
    tempering: Tempering | None,
    clamped: Tensor | None,
    first_chain: int,
    highest: bool,
) -> Tensor:
    weight = parameters.weight
    arguments = (visible, hidden, parameters, rng, sweeps, tempering, clamped, first_chain)
    route = route_for(weight.device, weight.dtype)
    if route == "reference":
        with full_precision():
            return gibbs.gibbs_sweeps(*arguments, _stream_type(weight.device))
    with _on(weight.device):
        plain = route == "cuda" and tempering is None and clamped is None
        resident = _resident_sweeps(weight, highest, visible, hidden) if plain else None
        # The resident kernel keeps states as bits, so a start that may hold probabilities takes one Triton sweep.
        in_triton = sweeps if resident is None else int(visible.dtype != torch.bool)
        log_weights, plan = weight.new_empty(0, dtype=torch.float64), _plan(visible.shape[0], weight, highest)
        if in_triton:
            log_weights = _module("gibbs").gibbs_sweeps(*arguments[:4], in_triton, *arguments[5:], highest, plan)
        if resident is not None and sweeps > in_triton:
            resident(visible, hidden, parameters, rng, sweeps - in_triton, first_chain)
        return log_weights


def weighted_updates(
    data: Tensor,
    order: Tensor,
    rates: Tensor,
    betas: Tensor,
    state: WeightedState,
    rule: UpdateRule,
    first_chain: int,
    all_reduce: AllReduce | None,
    highest: bool,
) -> Tensor:
    weight, chains = state.weight, state.chains.shape[0]
    route = route_for(weight.device, weight.dtype)
    if route == "reference":
        with full_precision():
            stream_type = _stream_type(weight.device)
            return weighted.weighted_updates(
                data, order, rates, betas, state, rule, first_chain, all_reduce, stream_type
            )
    with _on(weight.device):
        launch = _module("weighted").weighted_updates
        rest = (
            first_chain,
            all_reduce,
            highest,
            _plan(max(chains, -(-order.shape[0] // rates.shape[0])), weight, highest),
        )
        resident = _resident_sweeps(weight.T, highest, state.chains) if route == "cuda" and rule.sweeps > 1 else None
        if resident is None:
            return launch(data, order, rates, betas, state, rule, *rest)
        # The hidden states persist, so the layers swap roles. The last sweep is Triton's, which needs its statistics.
        swapped, applied = Parameters(weight.T, state.hidden_bias, state.visible_bias), []
        visible = state.chains.new_empty(chains, len(weight))
        for rows, rate, beta in zip(order.tensor_split(rates.shape[0]), rates.split(1), betas.split(1), strict=True):
            resident(state.chains, visible, swapped, state.rng, rule.sweeps - 1, first_chain)
            applied.append(launch(data, rows, rate, beta, state, rule._replace(sweeps=1), *rest))
        return torch.cat(applied)
