"""The adaptive steps of reference/adaptive.py, with every decision taken on the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import prelu

from fastrbm_kernels.reference.ranks import add_up
from fastrbm_kernels.routes.graph.batches import stretches
from fastrbm_kernels.routes.graph.operands import (
    blank_operand,
    operand_type,
    padded,
    product,
    scalars,
    stage,
    write_back,
)
from fastrbm_kernels.routes.graph.tools import Tools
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


class _Batch(NamedTuple):
    """What follows from the number of rows. Each launch that a step saves counts, so this is worked out once."""

    rows: Tensor
    share: Tensor  # of one row
    momentum: Tensor
    centring_share: Tensor


def _batch_of(rows: Tensor) -> _Batch:
    momentum = (rows / (rows + MOMENTUM_ROWS)).clamp(max=MOST_MOMENTUM) * (rows > 1)
    return _Batch(rows, rows.reciprocal(), momentum, (rows + CENTRING_ROWS).reciprocal())


class _Setup(NamedTuple):
    """What the steps of a stretch share. Numbers are tensors, and the state's vectors are padded."""

    state: AdaptiveState
    operand: Tensor
    rule_name: str
    linear_output: bool
    all_reduce: AllReduce | None
    batch: _Batch
    if_refused: Tensor  # the factors of `_move` that change nothing
    positive_slope: Tensor
    negative_slope: Tensor
    constant_step: Tensor
    target_scale: Tensor


class _Side(NamedTuple):
    """One direction through W. `inputs` have the operands' type; they, the outputs and the targets are centred."""

    inputs: Tensor
    sums: Tensor
    outputs: Tensor
    targets: Tensor
    linear: bool


def _slope(sums: Tensor, linear: bool, setup: _Setup) -> Tensor | float:
    return 1.0 if linear else torch.where(sums >= 0, setup.positive_slope, setup.negative_slope)


def _side(inputs: Tensor, targets: Tensor, setup: _Setup, *, down: bool = False, linear: bool = False) -> _Side:
    s, inputs = setup.state, inputs.to(setup.operand.dtype)
    operand, bias, mean = (
        (setup.operand.T, s.visible_bias, s.visible_mean) if down else (setup.operand, s.hidden_bias, s.hidden_mean)
    )
    sums = product(inputs, operand).add_(bias)
    if linear:
        outputs = sums
    elif setup.rule_name == "published":
        outputs = _slope(sums, linear, setup) * sums
    else:
        outputs = prelu(sums, setup.negative_slope[None])
    return _Side(inputs, sums, outputs - mean, targets, linear)


def _sides(batch: list[Tensor], setup: _Setup) -> list[_Side]:
    """The side that goes up, then for an RBM the one that goes down. `batch` is the inputs, then any targets."""
    s = setup.state
    stage(s.weight, setup.operand)
    x = batch[0].float() * s.scale - s.visible_mean
    if len(batch) > 1:
        return [_side(x, batch[1].float() * setup.target_scale - s.hidden_mean, setup, linear=setup.linear_output)]
    y = _side(x, x, setup).outputs
    down = _side(y, x, setup, down=True, linear=setup.linear_output)
    return [_side(down.outputs, y, setup), down]


def _squares(tensor: Tensor) -> Tensor:
    return torch.dot(tensor.flatten(), tensor.flatten())


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Both come from one effect, so where the denominator is 0 the numerator is too."""
    return numerator / denominator.clamp(min=torch.finfo(torch.float32).tiny)


def _joined_error(miss: Tensor, poison: Tensor, sums: list[Tensor], setup: _Setup, tied: bool) -> tuple[Tensor, _Batch]:
    """Adds `sums` up over the ranks. Returns the mean squared error and the batch, both over all ranks too."""
    squares, batch = _squares(miss), setup.batch
    if setup.all_reduce is not None:
        squares, rows = squares + poison, batch.rows.clone()
        add_up([*sums, squares, rows], setup.all_reduce)
        batch = _batch_of(rows)
    return torch.addcmul(poison, squares, batch.share, value=1 / setup.state.weight.shape[0 if tied else 1]), batch


def _unpadded(gradient: Tensor, value: Tensor) -> Tensor:
    """Also finite, so that a refused step's size of 0 really changes nothing."""
    gradient = gradient.nan_to_num_()
    return gradient[: value.shape[0], : value.shape[1]] if value.ndim == 2 else gradient


def _published_step(sides: list[_Side], poison: Tensor, cooldown: Tensor | None, setup: _Setup) -> Tensor:
    s, low = setup.state, setup.operand.dtype
    misses = [side.outputs - side.targets for side in sides]
    deltas = [_slope(side.sums, side.linear, setup) * miss for side, miss in zip(sides, misses, strict=True)]
    gradients = [product(side.inputs.T, delta.to(low)) for side, delta in zip(sides, deltas, strict=True)]
    bias_gradients = [delta.sum(0) for delta in deltas]
    error, _ = _joined_error(misses[-1], poison, [*gradients, *bias_gradients], setup, tied=len(sides) == 2)

    terms = []
    for side, gradient, bias_gradient in zip(sides, gradients, bias_gradients, strict=True):
        q = _slope(side.targets, side.linear, setup)
        effect = product(side.inputs, gradient.to(low)).add_(bias_gradient).mul_(q)
        terms.append(torch.stack([(effect * (q * side.sums - side.targets)).sum(), _squares(effect)]))
    add_up(terms, setup.all_reduce)
    numerators, denominators = torch.stack([terms[0], terms[-1]], dim=1)
    steps = _ratio(numerators, denominators)

    if cooldown is not None:
        steps = steps * cooldown
        sizes = torch.where(error < torch.inf, -steps, 0.0)
        for index, bias in enumerate([s.hidden_bias, s.visible_bias][: len(sides)]):
            gradient = gradients[index].T if index else gradients[index]
            s.weight.addcmul_(_unpadded(gradient, s.weight), sizes[index])
            bias.addcmul_(_unpadded(bias_gradients[index], bias), sizes[index])
    return torch.cat([error[None], steps, numerators, denominators])


def _move(gradients: list[Tensor], hidden_total: Tensor, factors: Tensor, s: AdaptiveState) -> None:
    """`gradients` are sums over the batch: W's, the hidden bias's and for an RBM the visible bias's."""
    kept, ahead, size, centring_share = factors
    moving = [
        (s.weight, s.weight_velocity, 1.0),
        (s.hidden_bias, s.hidden_velocity, BIAS_GAIN),
        (s.visible_bias, s.visible_velocity, BIAS_GAIN),
    ]
    for gradient, (value, velocity, gain) in zip(gradients, moving, strict=False):
        gradient = _unpadded(gradient, value)
        velocity.mul_(kept).addcmul_(gradient, size, value=gain)
        value.addcmul_(gradient, size, value=-gain).addcmul_(velocity, ahead, value=-1)
    if len(gradients) == 3:
        visible, hidden = s.weight.shape
        shift = hidden_total.nan_to_num_().mul_(centring_share)
        s.hidden_mean.add_(shift)
        s.visible_bias[:visible].addmv_(s.weight, shift[:hidden])


def _stable_step(sides: list[_Side], poison: Tensor, cooldown: Tensor | None, setup: _Setup) -> Tensor:
    up, tied, low = sides[0], len(sides) == 2, setup.operand.dtype
    deltas = [side.outputs - side.targets for side in sides]
    visible, hidden = up.inputs, deltas[0].to(low)
    if tied:  # both terms as one product
        visible, hidden = torch.cat([visible, deltas[1].to(low)]), torch.cat([hidden, sides[1].inputs])
    gradient = product(visible.T, hidden)
    bias_gradients = [delta.sum(0) for delta in deltas]
    hidden_total = up.targets.sum(0)
    error, batch = _joined_error(deltas[-1], poison, [gradient, *bias_gradients, hidden_total], setup, tied)

    length = torch.linalg.vector_norm(gradient) * batch.share
    # Not add_(..., alpha=...) in the effects: Inductor folds that into the product, and drops the factor.
    bias_effects = [BIAS_GAIN * bias_gradient for bias_gradient in bias_gradients]
    bias_squares = _squares(torch.cat(bias_gradients))
    numerator = (length.square() * batch.rows).addcmul_(bias_squares, batch.share, value=BIAS_GAIN)
    if setup.rule_name == "stable":
        direction = gradient.to(low)
        effects = [
            _squares(product(side.inputs, operand).add_(bias_effect))
            for side, operand, bias_effect in zip(sides, (direction, direction.T), bias_effects, strict=False)
        ]
        denominator = (effects[0] + effects[1] if tied else effects[0]) * batch.share * batch.share
        add_up([denominator], setup.all_reduce)
        step = STEP_FRACTION * _ratio(numerator, denominator)
    else:
        step, denominator = setup.constant_step, torch.zeros_like(numerator)
    step = torch.minimum(step, LONGEST_MOVE / length)

    if cooldown is not None:
        step = step * cooldown
        factors = torch.stack([batch.momentum, batch.momentum, step * batch.share, batch.centring_share])
        factors = torch.where(error < torch.inf, factors, setup.if_refused)
        _move([gradient, *bias_gradients], hidden_total, factors, setup.state)
    return torch.stack([error, step, step, numerator, numerator, denominator, denominator])


def _log_row(sides: list[_Side], poison: Tensor, cooldown: Tensor | None, setup: _Setup) -> Tensor:
    """Takes the step too, unless there is no cooldown."""
    return (_published_step if setup.rule_name == "published" else _stable_step)(sides, poison, cooldown, setup)


def _step(batch: list[Tensor], poison: Tensor, cooldown: Tensor, setup: _Setup) -> Tensor:
    return _log_row(_sides(batch, setup), poison, cooldown, setup)


def _set_up(tools: Tools, state: AdaptiveState, rule: Rule, rows: int, all_reduce: AllReduce | None) -> _Setup:
    # A single row gains nothing from the tensor cores. fp16 will not do, since an outlier overflows it.
    dtype = torch.float32 if tools.job.rows == 1 else operand_type(tools.job, torch.bfloat16)
    row_count, zero, one, *numbers = scalars(
        state.weight, rows, 0, 1, *rule.slopes, rule.constant_step, rule.target_scale
    )
    return _Setup(
        AdaptiveState._make(padded(tensor) if tensor.ndim == 1 else tensor for tensor in state),
        blank_operand(state.weight, dtype),
        rule.name,
        rule.linear_output,
        all_reduce,
        _batch_of(row_count),
        torch.stack([one, zero, zero, zero]),
        *numbers,
    )


class AdaptiveSteps:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.step = tools.fused(_step)

    def __call__(
        self,
        data: Tensor,
        targets: Tensor | None,
        order: Tensor,
        cooldown: Tensor,
        state: AdaptiveState,
        rule: Rule,
        all_reduce: AllReduce | None,
    ) -> Tensor:
        def take_steps(poison: Tensor, factors: Tensor, *batches: Tensor) -> tuple[Tensor]:
            setup = _set_up(self.tools, state, rule, batches[0].shape[1], all_reduce)
            steps = zip(poison, factors, *map(padded, batches), strict=True)
            log = [self.step(batch, spoiled, factor, setup) for spoiled, factor, *batch in steps]
            for tensor, padded_tensor in zip(state, setup.state, strict=True):
                write_back(tensor, padded_tensor)
            return (torch.stack(log),)

        logs: list[Tensor] = []
        products = self.tools.job.products
        for stretch in stretches(data, order, len(cooldown), products):
            batches = [stretch.rows_of(rows) for rows in (data, targets) if rows is not None]
            inputs = (stretch.poison, cooldown[stretch.steps], *batches)
            logs += self.tools.run(take_steps, inputs, fixed=state, settings=rule, products=products)
        return torch.cat(logs)


class AdaptivePasses:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools

    def __call__(self, data: Tensor, state: AdaptiveState, rule: Rule) -> Passes:
        visible, hidden = state.weight.shape

        def look(rows: Tensor) -> Passes:
            setup = _set_up(self.tools, state, rule, len(rows), None)
            up, down = sides = _sides([padded(rows)], setup)
            log = _log_row(sides, torch.zeros_like(setup.batch.rows), None, setup)
            return Passes(
                hidden=up.targets[:, :hidden] + state.hidden_mean,
                reconstruction=down.outputs[:, :visible] + state.visible_mean,
                second_hidden=up.outputs[:, :hidden] + state.hidden_mean,
                numerators=log[LOG_NUMERATORS : LOG_NUMERATORS + 2].clone(),
                denominators=log[LOG_DENOMINATORS : LOG_DENOMINATORS + 2].clone(),
            )

        return Passes._make(self.tools.run(look, [data], fixed=state, settings=rule, products=self.tools.job.products))
