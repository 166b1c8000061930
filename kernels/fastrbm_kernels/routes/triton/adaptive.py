"""The host side of the adaptive kernel."""

from functools import lru_cache

import torch
import triton
from torch import Tensor

from fastrbm_kernels.job import STEPS, Job
from fastrbm_kernels.routes.triton.adaptive_kernel import Offsets, Phases, Settings, adaptive_kernel
from fastrbm_kernels.routes.triton.adaptive_phases import Flags
from fastrbm_kernels.routes.triton.launch import Join, Launcher, Layout, sums_between
from fastrbm_kernels.routes.triton.plan import MOST_PROGRAMS, Plan
from fastrbm_kernels.state import LOG_WIDTH, AdaptiveState, AllReduce, Passes, Rule


def _phases(flags: Flags) -> Phases:
    needed = {"up": flags.tied, "down": flags.tied, "join": flags.distributed, "search": not flags.constant}
    present = [name for name in Phases._fields if needed.get(name, True)]
    return Phases._make(present.index(name) if name in present else None for name in Phases._fields)


@lru_cache(maxsize=64)
def _settings(rule: Rule, tied: bool) -> Settings:
    up_slopes = rule.slopes if tied else rule.output_slopes
    return Settings._make(map(float, (*up_slopes, *rule.output_slopes, rule.constant_step, rule.target_scale)))


class _Adaptive:
    def __init__(self, job: Job, plan: Plan) -> None:
        assert isinstance(job.rule, Rule)
        self.flags = Flags(
            published=job.rule.name == "published",
            constant=job.rule.name == "constant",
            tied=job.hidden_type is None,
            updates=job.operation == STEPS,
            distributed=job.distributed,
        )
        self.phases = _phases(self.flags)
        changed = [name for name in AdaptiveState._fields if name not in ("visible_mean", "scale")]
        self.launcher = Launcher(
            adaptive_kernel,
            job,
            plan,
            torch.bfloat16,
            changed=changed if self.flags.updates else (),
            constants=(self.flags, self.phases),
        )
        self.layout = lru_cache(maxsize=16)(self._layout)

    def _layout(self, rows: int) -> Layout:
        shape, flags = self.launcher.shape, self.flags
        operand = self.launcher.operand_type.itemsize
        weights = shape.visible * shape.padded_hidden
        visible_batch = operand * rows * shape.padded_visible
        hidden_batch = operand * rows * shape.padded_hidden
        blocks = triton.cdiv(rows, shape.tile_rows)
        two_gradients = flags.published and flags.tied
        shares = 4 * MOST_PROGRAMS
        sizes = Offsets(
            weight=operand * weights,
            up_gradient=operand * weights,
            down_gradient=operand * weights * two_gradients,
            x0=visible_batch,
            x1=visible_batch * flags.tied,
            visible_delta=visible_batch * flags.tied,
            visible_residual=visible_batch * two_gradients,
            y0=hidden_batch,
            y1=hidden_batch * (not flags.updates),
            hidden_delta=hidden_batch,
            hidden_residual=hidden_batch * flags.published,
            visible_parts=4 * blocks * shape.padded_visible,
            hidden_parts=4 * blocks * shape.padded_hidden,
            y0_parts=4 * blocks * shape.padded_hidden,
            weight_squares=shares,
            bias_squares=shares,
            up_numerator=shares,
            down_numerator=shares,
            up_denominator=shares,
            down_denominator=shares,
            error=shares,
            all_rows=4,
            visible_total=4 * shape.padded_visible,
            hidden_total=4 * shape.padded_hidden,
            y0_total=4 * shape.padded_hidden,
            up_wide_gradient=4 * weights * flags.distributed,
            down_wide_gradient=4 * weights * (flags.distributed and two_gradients),
        )
        return self.launcher.lay_out(sizes)


class AdaptiveSteps(_Adaptive):
    """See reference.adaptive.adaptive_steps."""

    def __call__(
        self,
        data: Tensor,
        targets: Tensor | None,
        order: Tensor,
        cooldown: Tensor,
        state: AdaptiveState,
        rule: Rule,
        all_reduce: AllReduce | None = None,
    ) -> Tensor:
        launcher = self.launcher
        steps = cooldown.shape[0]
        least_rows, longer_batches = divmod(order.shape[0], steps)
        rows = least_rows + (longer_batches > 0)
        log = torch.empty(steps, LOG_WIDTH, dtype=torch.float32, device=launcher.device)
        arguments = (
            *(data, targets, order, cooldown, log),
            *(data.shape[0], least_rows, longer_batches, steps),
            _settings(rule, self.flags.tied),
        )
        call = launcher.call(state, arguments, self.layout(rows))
        phases = self.phases.update + 1
        patience = launcher.patience(rows, products=3)
        if all_reduce is None:
            launcher.run(call, patience, first_tick=0, end_tick=1 + steps * phases)
        else:
            at = call.offsets
            joins = [Join(self.phases.gradient, sums_between(call, at.error))]
            if self.phases.search is not None:
                joins.append(Join(self.phases.search, sums_between(call, at.up_numerator, at.error)))
            launcher.run_on_ranks(call, patience, steps, phases, joins, all_reduce)
        return log


class AdaptivePasses(_Adaptive):
    """See reference.adaptive.adaptive_passes."""

    def __call__(self, data: Tensor, state: AdaptiveState, rule: Rule) -> Passes:
        launcher = self.launcher
        rows = data.shape[0]
        new = state.weight.new_empty
        passes = Passes(
            hidden=new(rows, launcher.shape.hidden),
            reconstruction=new(rows, launcher.shape.visible),
            second_hidden=new(rows, launcher.shape.hidden),
            numerators=new(2),
            denominators=new(2),
        )
        # One step on all the rows as they lie.
        arguments = (data, None, None, None, passes, rows, rows, 0, 1, _settings(rule, True))
        call = launcher.call(state, arguments, self.layout(rows))
        launcher.run(call, launcher.patience(rows, products=3), first_tick=0, end_tick=2 + self.phases.update)
        return passes
