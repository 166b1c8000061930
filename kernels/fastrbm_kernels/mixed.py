"""A visible layer of Gaussian, binary and categorical columns.

A column has a unit for each of its sufficient statistics, so that every formula for a model stays that of binary units:

| kind        | its units                 | their sums                    |
|-------------|---------------------------|-------------------------------|
| Gaussian    | v, and -v^2 / 2           | mean / variance, 1 / variance |
| binary      | v                         | the logit                     |
| categorical | one for each of its codes | the logits                    |

The units lie in this order: Gaussian values, their squares, binary ones, and the categorical groups. A square has no
weights, so its bias is the column's precision. Data come as columns, in the same order, with one number for each.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm_kernels.units import BERNOULLI, Sampler, StochasticUnits

# For standardised columns. Narrower ones would keep chains from moving.
LEAST_PRECISION, MOST_PRECISION = 0.25, 25.0
# Smooths means as if they came from so many rows.
_ROWS_OF_A_BASE = 50


@dataclass(frozen=True)
class Mixed(StochasticUnits):
    """Its formulas take a step for each run of equal `groups`, so those should be sorted."""

    gaussian: int = 0
    binary: int = 0
    groups: tuple[int, ...] = ()  # how many codes each categorical column has

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many units each binary or categorical column has."""
        return (1,) * self.binary + self.groups

    @cached_property
    def width(self) -> int:
        return 2 * self.gaussian + sum(self.sizes)

    @property
    def columns(self) -> int:
        return self.gaussian + len(self.sizes)

    @property
    def state_type(self) -> torch.dtype:
        return torch.float32 if self.gaussian else torch.bool

    @property
    def squares(self) -> slice:
        return slice(self.gaussian, 2 * self.gaussian)

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """How many neighbouring groups have one size, and that size."""
        return [(len(list(run)), size) for size, run in groupby(self.groups)]

    def split_units(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """Gaussian values, their squares, binary units, and runs of groups as (..., groups, codes)."""
        widths = [self.gaussian, self.gaussian, self.binary, *(count * size for count, size in self._runs)]
        linear, squares, binary, *runs = values.split(widths, -1)
        return linear, squares, binary, [run.unflatten(-1, shape) for run, shape in zip(runs, self._runs, strict=True)]

    def _split_columns(self, values: Tensor) -> tuple[Tensor, Tensor, Iterator[tuple[Tensor, int]]]:
        """The runs come as (..., groups, 1), each with its number of codes."""
        gaussian, binary, *runs = values.split([self.gaussian, self.binary, *(count for count, _ in self._runs)], -1)
        return gaussian, binary, ((run[..., None], size) for run, (_, size) in zip(runs, self._runs, strict=True))

    @staticmethod
    def _joined(linear: Tensor, squares: Tensor, binary: Tensor, runs: list[Tensor]) -> Tensor:
        return torch.cat(
            [linear, squares, binary.to(linear.dtype), *(run.flatten(-2).to(linear.dtype) for run in runs)], -1
        )

    def expand(self, columns: Tensor) -> Tensor:
        """A code that its column does not have becomes infinite."""
        gaussian, binary, runs = self._split_columns(columns.to(torch.promote_types(columns.dtype, torch.float32)))
        groups = []
        for codes, size in runs:
            on = codes == torch.arange(size, device=codes.device)
            otherwise = torch.where(codes.isnan(), codes, math.inf)
            groups.append(torch.where(on.any(-1, keepdim=True), on, otherwise))
        return self._joined(gaussian, -gaussian.square() / 2, binary, groups)

    def contract(self, means: Tensor) -> Tensor:
        linear, _, binary, runs = self.split_units(means.to(torch.promote_types(means.dtype, torch.float32)))
        return torch.cat([linear, binary.round(), *(run.argmax(-1).to(linear.dtype) for run in runs)], -1)

    def over_units(self, of_columns: Tensor) -> Tensor:
        """Each column's value, for each of its units."""
        gaussian, binary, runs = self._split_columns(of_columns)
        return self._joined(gaussian, gaussian, binary, [run.expand(*run.shape[:-1], size) for run, size in runs])

    def mean(self, sums: Tensor) -> Tensor:
        linear, precision, binary, runs = self.split_units(sums)
        centre = linear / precision
        squares = -(centre.square() + precision.reciprocal()) / 2
        return self._joined(centre, squares, binary.sigmoid(), [run.softmax(-1) for run in runs])

    def idle(self, sums: Tensor) -> Tensor:
        low, high = torch.aminmax(self.mean(sums), dim=0)
        return high - low < 0.01

    def quantiles(self, sums: Tensor, uniforms: Tensor) -> Tensor:
        """The states that one uniform for each column picks."""
        linear, precision, binary, runs = self.split_units(sums)
        of_gaussian, of_binary, of_runs = self._split_columns(uniforms.to(sums.dtype))
        values = (linear + torch.special.ndtri(of_gaussian) * precision.sqrt()) / precision
        groups = []
        for run, (uniform, size) in zip(runs, of_runs, strict=True):
            codes = (run.softmax(-1).cumsum(-1)[..., :-1] <= uniform).sum(-1, keepdim=True)
            groups.append(codes == torch.arange(size, device=codes.device))
        return self._joined(values, -values.square() / 2, of_binary < binary.sigmoid(), groups)

    def draw(self, sums: Tensor, sampler: Sampler) -> Tensor:
        return sampler.invert(lambda uniforms: self.quantiles(sums, uniforms), len(sums), self.columns)

    def log_normaliser(self, sums: Tensor) -> Tensor:
        """A column's stands in its first unit."""
        linear, precision, binary, runs = self.split_units(sums)
        gaussian = (linear.square() / precision + (2 * math.pi / precision).log()) / 2
        groups = [pad(run.logsumexp(-1, keepdim=True), (0, run.shape[-1] - 1)) for run in runs]
        return self._joined(gaussian, torch.zeros_like(gaussian), BERNOULLI.log_normaliser(binary), groups)

    def _gaussian_variance(self, linear: Tensor, squares: Tensor) -> Tensor:
        return (-2 * squares - linear.square()).clamp(1 / MOST_PRECISION, 1 / LEAST_PRECISION)

    def bias_for(self, mean: Tensor, rows: Tensor | float) -> Tensor:
        """One more row, spread over a group's codes, keeps it finite."""
        linear, squares, binary, runs = self.split_units(mean)
        _, _, binary_rows, run_rows = self.split_units(torch.zeros_like(mean) + rows)
        precision = self._gaussian_variance(linear, squares).reciprocal()
        groups = [
            (run.clamp(min=0) * count + 1 / run.shape[-1]).log() for run, count in zip(runs, run_rows, strict=True)
        ]
        groups = [group - group.mean(-1, keepdim=True) for group in groups]
        return self._joined(linear * precision, precision, BERNOULLI.bias_for(binary, binary_rows), groups)

    def base_with(self, means: Tensor) -> Tensor:
        return self.bias_for(means, _ROWS_OF_A_BASE)

    def variance(self, means: Tensor) -> Tensor:
        linear, squares, *_ = self.split_units(means)
        variance = self._gaussian_variance(linear, squares)
        return torch.cat([variance, variance.square() / 2, BERNOULLI.variance(means[..., self.squares.stop :])], -1)

    def encode(self, rows: Tensor) -> Tensor:
        return self.expand(self.contract(rows))

    def centred(self, weight: Tensor) -> Tensor:
        """The same model's weights, with zero sum over each group, and none for the squares."""
        linear, squares, binary, runs = self.split_units(weight.T)
        groups = [run - run.mean(-1, keepdim=True) for run in runs]
        return self._joined(linear, torch.zeros_like(squares), binary, groups).T.contiguous()
