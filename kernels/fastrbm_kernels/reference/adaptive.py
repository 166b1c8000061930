"""Adaptive steps of the ReLU RBM and of the supervised layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.reference.batches import batches
from fastrbm_kernels.reference.ranks import join
from fastrbm_kernels.state import (
    BIAS_GAIN,
    CENTRING_ROWS,
    LOG_DENOMINATORS,
    LOG_NUMERATORS,
    LONGEST_MOVE,
    MOMENTUM_ROWS,
    MOST_MOMENTUM,
    STEP_FRACTION,
    AdaptiveState,
    AllReduce,
    Passes,
    Rule,
)
from fastrbm_kernels.units import Rectified


class _Layer(NamedTuple):
    """One direction through W, with what it should have produced. Inputs, outputs and targets are centred."""

    inputs: Tensor
    sums: Tensor
    outputs: Tensor
    targets: Tensor
    units: Rectified


def _layer(inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, targets: Tensor, units: Rectified) -> _Layer:
    sums = torch.addmm(bias, inputs, weight)
    return _Layer(inputs, sums, units.mean(sums) - mean, targets, units)


def _layers(x: Tensor, targets: Tensor | None, s: AdaptiveState, rule: Rule) -> list[_Layer]:
    """The layer that goes up, then for an RBM the one that goes down."""
    x = x.to(s.weight.dtype) * s.scale - s.visible_mean
    if targets is not None:
        targets = targets.to(x.dtype) * rule.target_scale - s.hidden_mean
        return [_layer(x, s.weight, s.hidden_bias, s.hidden_mean, targets, rule.output_units)]
    y = rule.units.mean(torch.addmm(s.hidden_bias, x, s.weight)) - s.hidden_mean
    down = _layer(y, s.weight.T, s.visible_bias, s.visible_mean, x, rule.output_units)
    return [_layer(down.outputs, s.weight, s.hidden_bias, s.hidden_mean, y, rule.units), down]


def _squares(tensor: Tensor) -> float:
    return float(torch.dot(tensor.ravel(), tensor.ravel()))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else 0.0


def _published_step(
    layers: list[_Layer], s: AdaptiveState, cooldown: float | None, all_reduce: AllReduce | None
) -> list[float]:
    deltas = [layer.units.slope(layer.sums) * (layer.outputs - layer.targets) for layer in layers]
    gradients = [layer.inputs.T @ delta for layer, delta in zip(layers, deltas, strict=True)]
    bias_gradients = [delta.sum(0) for delta in deltas]
    miss = layers[-1].outputs - layers[-1].targets
    error, rows = join([*gradients, *bias_gradients], [_squares(miss), len(miss)], all_reduce)
    error /= rows * miss.shape[1]

    terms = []
    for layer, gradient, bias_gradient in zip(layers, gradients, bias_gradients, strict=True):
        q = layer.units.slope(layer.targets)
        effect = q * torch.addmm(bias_gradient, layer.inputs, gradient)
        terms.append(torch.stack([(effect * (q * layer.sums - layer.targets)).sum(), effect.square().sum()]))
    join(terms, [], all_reduce)
    numerators, denominators = torch.stack([terms[0], terms[-1]]).T.tolist()
    steps = [_ratio(*pair) * (cooldown or 0.0) for pair in zip(numerators, denominators, strict=True)]

    if cooldown is not None and math.isfinite(error):
        for side, (weight, bias) in enumerate([(s.weight, s.hidden_bias), (s.weight.T, s.visible_bias)][: len(layers)]):
            weight.sub_(gradients[side], alpha=steps[side])
            bias.sub_(bias_gradients[side], alpha=steps[side])
    return [error, *steps, *numerators, *denominators]


def _stable_step(
    layers: list[_Layer], s: AdaptiveState, rule: Rule, cooldown: float | None, all_reduce: AllReduce | None
) -> list[float]:
    up, tied = layers[0], len(layers) == 2
    deltas = [layer.outputs - layer.targets for layer in layers]
    gradient, bias_gradients, hidden_total = up.inputs.T @ deltas[0], [d.sum(0) for d in deltas], up.targets.sum(0)
    if tied:
        gradient.addmm_(deltas[1].T, up.targets)
    error, rows = join([gradient, *bias_gradients, hidden_total], [_squares(deltas[-1]), len(up.inputs)], all_reduce)
    error /= rows * deltas[-1].shape[1]

    # Gradients stay sums over the batch, which saves a pass over W; `rows` is divided out of the scalars.
    squared_length = _squares(gradient) / rows**2
    numerator = rows * squared_length + BIAS_GAIN * sum(map(_squares, bias_gradients)) / rows
    step, denominator = rule.constant_step, 0.0
    if rule.name == "stable":
        for layer, direction, bias_gradient in zip(layers, (gradient, gradient.T), bias_gradients, strict=False):
            effect = torch.addmm(bias_gradient, layer.inputs, direction, beta=BIAS_GAIN / rows, alpha=1 / rows)
            denominator += _squares(effect)
        (denominator,) = join([gradient.new_empty(0)], [denominator], all_reduce)
        step = STEP_FRACTION * _ratio(numerator, denominator)
    if step * math.sqrt(squared_length) > LONGEST_MOVE:
        step = LONGEST_MOVE / math.sqrt(squared_length)
    step *= cooldown or 0.0

    if cooldown is not None and math.isfinite(error):
        momentum = 0.0 if rows == 1 else min(MOST_MOMENTUM, rows / (rows + MOMENTUM_ROWS))
        moving = [(s.weight, s.weight_velocity), (s.hidden_bias, s.hidden_velocity)]
        moving += [(s.visible_bias, s.visible_velocity)] * tied
        for (value, velocity), direction in zip(moving, [gradient, *bias_gradients], strict=True):
            move = direction.mul_(step / rows * (1.0 if value is s.weight else BIAS_GAIN))
            torch.add(move, velocity, alpha=momentum, out=velocity)
            value.sub_(move.add_(velocity, alpha=momentum))
        if tied:
            shift = hidden_total / (rows + CENTRING_ROWS)
            s.hidden_mean.add_(shift)
            s.visible_bias.addmv_(s.weight, shift)
    return [error, step, step, numerator, numerator, denominator, denominator]


def _step(
    layers: list[_Layer], state: AdaptiveState, rule: Rule, cooldown: float | None, all_reduce: AllReduce | None
) -> list[float]:
    """One step and its log row. With no cooldown, or a batch that is not finite, nothing is changed."""
    if rule.name == "published":
        return _published_step(layers, state, cooldown, all_reduce)
    return _stable_step(layers, state, rule, cooldown, all_reduce)


def adaptive_steps(
    data: Tensor,
    targets: Tensor | None,
    order: Tensor,
    cooldown: Tensor,
    state: AdaptiveState,
    rule: Rule,
    all_reduce: AllReduce | None = None,
) -> Tensor:
    """Takes one step for each entry of `cooldown`, on near-equal slices of `order`, and returns their log."""
    steps, dtype = len(cooldown), state.weight.dtype
    inputs = batches(data, order, steps, dtype)
    outputs = [None] * steps if targets is None else batches(targets, order, steps, dtype)
    log = [
        _step(_layers(x, y, state, rule), state, rule, factor, all_reduce)
        for x, y, factor in zip(inputs, outputs, cooldown.tolist(), strict=True)
    ]
    return state.weight.new_tensor(log)


def adaptive_passes(data: Tensor, state: AdaptiveState, rule: Rule) -> Passes:
    up, down = layers = _layers(data, None, state, rule)
    log = _step(layers, state, rule, None, None)
    return Passes(
        up.targets + state.hidden_mean,
        down.outputs + state.visible_mean,
        up.outputs + state.hidden_mean,
        state.weight.new_tensor(log[LOG_NUMERATORS : LOG_NUMERATORS + 2]),
        state.weight.new_tensor(log[LOG_DENOMINATORS : LOG_DENOMINATORS + 2]),
    )
