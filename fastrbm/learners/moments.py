"""The columns' means and variances over every chunk of a stream so far."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm.data.checks import Summary


class Moments(NamedTuple):
    """Each has a float64 value for each column."""

    mean: Tensor
    variance: Tensor
    rows: Tensor


def merged(earlier: Moments | None, chunk: Summary) -> Moments:
    if earlier is None:
        return Moments(chunk.mean, chunk.variance, chunk.rows)
    rows = earlier.rows + chunk.rows
    share = (chunk.rows / rows).nan_to_num_()  # a column may have been missing throughout
    shift = chunk.mean - earlier.mean
    variance = earlier.variance.lerp(chunk.variance, share) + share * (1 - share) * shift.square()
    return Moments(earlier.mean + share * shift, variance, rows)


def spread(mean: Tensor, variance: Tensor) -> Tensor:
    """The standard deviation; failing that the size of the constant, and failing that 1."""
    return torch.where(variance > 0, variance.sqrt(), torch.where(mean != 0, mean.abs(), 1.0)).clamp(min=1e-30)


def common_spread(moments: Moments) -> Tensor:
    """One spread for all columns."""
    return spread(moments.mean.abs().mean(), moments.variance.mean())
