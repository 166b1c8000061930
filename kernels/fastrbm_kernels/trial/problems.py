"""Seeded arguments for a job's operation, for checking and timing it."""

import numpy as np
import torch
from torch import Tensor

from fastrbm_kernels.calls import Call, JumpsCall, PassesCall, StepsCall, SweepsCall, UpdatesCall
from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, Job
from fastrbm_kernels.state import AdaptiveState, Given, Parameters, Rule, Tempering, UpdateRule, WeightedState

# Both words of the key matter, and the draw number carries into its upper word at once.
SEED, DRAW, FIRST_CHAIN = -(2**40) - 7, 2**32 - 1, 48


def two_equal_ranks(tensor: Tensor) -> None:
    tensor.mul_(2)


class Maker:
    """Draws on the host, so that PyTorch's generators stay as the caller left them."""

    def __init__(self, job: Job, seed: int = 0) -> None:
        self.job = job
        self.random = np.random.default_rng(seed)
        self.shapes = ((job.visible, job.hidden), (job.visible,), (job.hidden,))

    def _placed(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(values).to(self.job.device).to(dtype or self.job.weight_type)

    def _normal(self, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> Tensor:
        return self._placed(self.random.standard_normal(shape, np.float32)) * deviation + mean

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return self._placed(self.random.random(shape, np.float32))

    def _schedule(self, first: float, last: float, steps: int) -> Tensor:
        return self._placed(np.linspace(first, last, steps))

    def _order(self, rows: int, steps: int, ragged: bool) -> Tensor:
        """Indices into `rows + 2` rows."""
        count = rows * steps - (ragged and rows > 1 and steps > 1)
        return self._placed(self.random.integers(rows + 2, size=count), torch.int64)

    def states(self, rows: int, units: int, dtype: torch.dtype | None) -> Tensor:
        """Zeros and ones, and in a floating-point type the quarters between them too."""
        assert dtype is not None
        levels = 4 if dtype.is_floating_point else 1
        whole = self._placed(self.random.integers(levels + 1, size=(rows, units), dtype=np.uint8), dtype)
        return whole / levels if dtype.is_floating_point else whole

    def _columns(self, rows: int, dtype: torch.dtype) -> Tensor:
        """Rows of data, which for mixed units have a number for each column."""
        units = self.job.units
        if units is None:
            return self.states(rows, self.job.visible, dtype)
        codes = self.random.integers((2,) * units.binary + units.groups, size=(rows, len(units.sizes)))
        return torch.cat([self._normal((rows, units.gaussian), 1), self._placed(codes)], 1).to(dtype)

    def data(self, rows: int) -> Tensor:
        data = self._columns(rows, self.job.visible_type)
        return data.masked_fill(self._uniform(tuple(data.shape)) < 0.2, torch.nan) if self.job.fills else data

    def visible_states(self, rows: int, dtype: torch.dtype) -> Tensor:
        units = self.job.units
        return units.expand(self._columns(rows, torch.float32)).to(dtype) if units else self._columns(rows, dtype)

    def _some_columns(self, rows: int) -> Tensor:
        units = self.job.units
        chosen = self._uniform((rows, units.columns if units else self.job.visible)) < 0.3
        return units.over_units(chosen) if units else chosen

    def _with_precisions(self, bias: Tensor) -> Tensor:
        if self.job.units:
            bias[self.job.units.squares].abs_().add_(1)
        return bias

    def _measurements(self, rows: int, units: int, dtype: torch.dtype) -> Tensor:
        return (
            self._normal((rows, units), 1, 0.5).to(dtype)
            if dtype.is_floating_point
            else self.states(rows, units, dtype)
        )

    def _adaptive_state(self, rule: Rule) -> AdaptiveState:
        weight, visible, hidden = self.shapes
        centred = float(rule.name != "published")
        return AdaptiveState(
            weight=self._normal(weight, 1 / (weight[0] ** 0.5 + weight[1] ** 0.5)),
            visible_bias=self._normal(visible, 1),
            hidden_bias=self._normal(hidden, 0.2),
            weight_velocity=self._normal(weight, 1e-5 * centred),
            visible_velocity=self._normal(visible, 1e-4 * centred),
            hidden_velocity=self._normal(hidden, 1e-4 * centred),
            visible_mean=self._normal(visible, 0.2 * centred, 0.4 * centred),
            hidden_mean=self._normal(hidden, 0.2 * centred),
            scale=self._normal(visible, 0.1, 1),
        )

    def _bernoulli_parameters(self) -> Parameters:
        """Exact in fp16, and so coarse that fp32 adds them exactly in any order. Only a near-tie can change a draw."""
        deviations = (3 / sum(self.shapes[0]) ** 0.5, 1, 1)
        drawn = (self._normal(shape, deviation) for shape, deviation in zip(self.shapes, deviations, strict=True))
        weight, visible_bias, hidden_bias = ((values.clamp(-3, 3) * 512).round() / 512 for values in drawn)
        if self.job.units:
            weight[self.job.units.squares].zero_()
        return Parameters(weight, self._with_precisions(visible_bias), hidden_bias)

    def _rng(self) -> Tensor:
        return self._placed(np.array([SEED, DRAW]), torch.int64)

    def _jumps_call(self, rows: int, chains: int) -> JumpsCall:
        job, given = self.job, None
        scouts = 0 if job.clamped else rows // 3
        if job.clamped:
            known = self._some_columns(chains)
            values = self.visible_states(chains, job.weight_type)
            given = Given(values, known, log_chances=self._normal((chains, rows), 1).log_softmax(1))
        return JumpsCall(
            hidden=self.states(chains, job.hidden, job.hidden_type),
            anchors=self.visible_states(rows - scouts, job.visible_type),
            parameters=self._bernoulli_parameters(),
            rng=self._rng(),
            scouts=scouts,
            given=given,
            first_chain=FIRST_CHAIN,
        )

    def call(self, steps: int, rows: int, chains: int, ragged: bool = True) -> Call:
        """Arguments for `steps` steps, sweeps or updates. If `ragged`, the last of several batches is a row short."""
        job = self.job
        all_reduce = two_equal_ranks if job.distributed else None
        if job.operation == SWEEPS:
            ladder, base_bias = self._uniform((steps + 1, chains)), self._normal((job.visible + job.hidden,), 1)
            tempering = Tempering(ladder, self._with_precisions(base_bias))
            return SweepsCall(
                visible=self.visible_states(chains, job.visible_type),
                hidden=self.states(chains, job.hidden, job.hidden_type),
                parameters=self._bernoulli_parameters(),
                rng=self._rng(),
                sweeps=steps,
                tempering=tempering if job.tempered else None,
                clamped=self._some_columns(chains) if job.clamped else None,
                first_chain=FIRST_CHAIN,
            )
        if job.operation == JUMPS:
            return self._jumps_call(rows, chains)
        if isinstance(job.rule, UpdateRule):
            averages = [self._uniform(shape) * 0.3 for shape in self.shapes]
            data_mean = self._normal((job.visible,), 0.05, 0.5)
            hidden = self.states(chains, job.hidden, job.hidden_type)
            return UpdatesCall(
                data=self.data(rows + 2),
                order=self._order(rows, steps, ragged),
                rates=self._schedule(0.02, 0.01, steps),
                betas=self._schedule(0.7, 1, steps),
                state=WeightedState._make([*self._bernoulli_parameters(), *averages, data_mean, hidden, self._rng()]),
                rule=job.rule,
                first_chain=FIRST_CHAIN,
                all_reduce=all_reduce,
            )
        assert job.operation in (PASSES, STEPS) and job.rule is not None
        data = self._measurements(rows + 2, job.visible, job.visible_type)
        if job.operation == PASSES:
            return PassesCall(data[:rows], self._adaptive_state(job.rule), job.rule)
        return StepsCall(
            data=data,
            targets=None if job.hidden_type is None else self._measurements(rows + 2, job.hidden, job.hidden_type),
            order=self._order(rows, steps, ragged),
            cooldown=self._schedule(0.9, 0.5, steps),
            state=self._adaptive_state(job.rule),
            rule=job.rule,
            all_reduce=all_reduce,
        )


def capped(job: Job, count: int, most_values: int) -> int:
    """`count` rows or chains, or as many as hold `most_values` values of the two layers."""
    return min(count, max(most_values // (job.visible + job.hidden), 2))
