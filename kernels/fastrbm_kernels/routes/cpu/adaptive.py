"""The steps and passes of reference/adaptive.py."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.calls import PassesCall, StepsCall
from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cpu import team
from fastrbm_kernels.routes.cpu.batch_steps import Products, batch_steps, new_products
from fastrbm_kernels.routes.cpu.compiler import HAS_BF16
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import as_array, reused
from fastrbm_kernels.routes.cpu.operands import new_matrix, wide
from fastrbm_kernels.routes.cpu.row_steps import row_steps
from fastrbm_kernels.routes.cpu.rows import NO_ROWS, checked_order, rows_of
from fastrbm_kernels.routes.cpu.sides import Buffers, Side, new_buffers
from fastrbm_kernels.routes.cpu.step_size import Steps
from fastrbm_kernels.state import LOG_DENOMINATORS, LOG_NUMERATORS, LOG_WIDTH, Passes, Rule

# With fewer weights than this, bf16 would cost digits and save no time.
_FEWEST_PAIRED_WEIGHTS = 2**12


class _Space(NamedTuple):
    visible: Buffers
    hidden: Buffers
    products: Products | None  # for batches
    scratches: list[np.ndarray]


def _space(job: Job, rows: int, threads: int) -> _Space:
    assert isinstance(job.rule, Rule)
    single = job.rows == 1
    paired = HAS_BF16 and not (job.highest or single) and job.visible * job.hidden >= _FEWEST_PAIRED_WEIGHTS
    return _Space(
        visible=new_buffers(rows, job.visible, paired),
        hidden=new_buffers(rows, job.hidden, paired),
        products=None if single else new_products(job, paired, published=job.rule.name == "published"),
        scratches=[new_matrix(LANES, job.hidden) for _ in range(threads)],
    )


def _side(bias: Tensor, velocity: Tensor, mean: Tensor, slopes: tuple[float, float], buffers: Buffers) -> Side:
    return Side(as_array(bias), as_array(velocity), as_array(mean), (float(slopes[0]), float(slopes[1])), buffers)


def _run(job: Job, call: StepsCall, applies: bool) -> Steps:
    state, rule, count, tied = call.state, call.rule, len(call.cooldown), call.targets is None
    order = checked_order(call.order, call.data)
    rows = -(-len(order) // count)
    of_a_step = job.products * rows * job.visible * job.hidden
    threads = 1 if job.rows == 1 else team.threads_for(of_a_step)
    space = reused(_space, job, wide(rows), threads)
    hidden_slopes = rule.slopes if tied else rule.output_slopes
    steps = Steps(
        data=rows_of(call.data),
        targets=NO_ROWS if call.targets is None else rows_of(call.targets),
        order=order,
        cooldown=as_array(call.cooldown),
        weight=as_array(state.weight),
        weight_velocity=as_array(state.weight_velocity),
        visible=_side(
            state.visible_bias, state.visible_velocity, state.visible_mean, rule.output_slopes, space.visible
        ),
        hidden=_side(state.hidden_bias, state.hidden_velocity, state.hidden_mean, hidden_slopes, space.hidden),
        visible_scale=as_array(state.scale),
        target_scale=np.full(job.hidden, rule.target_scale, np.float32),
        tied=tied,
        published=rule.name == "published",
        constant_step=float(rule.constant_step if rule.name == "constant" else 0),
        applies=applies,
        log=np.zeros((count, LOG_WIDTH), np.float32),
        shift=np.zeros(wide(job.hidden), np.float32),
    )
    if space.products is None:
        row_steps(steps)
    else:
        team.run(batch_steps, (steps, space.products), space.scratches, of_a_step * count)
    return steps


def adaptive_steps(job: Job, *arguments: Any) -> Tensor:
    return torch.from_numpy(_run(job, StepsCall(*arguments), applies=True).log)


def adaptive_passes(job: Job, *arguments: Any) -> Passes:
    data, state, rule = PassesCall(*arguments)
    order, cooldown = torch.arange(len(data), device=job.device), state.weight.new_zeros(1)
    steps = _run(job, StepsCall(data, None, order, cooldown, state, rule, None), applies=False)
    visible, hidden, log = steps.visible, steps.hidden, steps.log[0]

    def uncentred(values: np.ndarray, side: Side) -> np.ndarray:
        return values[: len(data), : len(side.mean)] + side.mean

    results = (
        uncentred(hidden.buffers.targets, hidden),
        uncentred(visible.buffers.outputs, visible),
        uncentred(hidden.buffers.outputs, hidden),
        log[LOG_NUMERATORS : LOG_NUMERATORS + 2].copy(),
        log[LOG_DENOMINATORS : LOG_DENOMINATORS + 2].copy(),
    )
    return Passes._make(map(torch.from_numpy, results))
