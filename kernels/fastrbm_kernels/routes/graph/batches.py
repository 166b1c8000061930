"""Cuts a call's steps into stretches that one graph can run, and gathers their rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.routes.graph.replay import graph_lengths

# The rows of a stretch are gathered at once, so they may hold this many values, or else one batch.
_GATHERED_VALUES = 2**21


class Stretch(NamedTuple):
    """Consecutive steps with batches of one size."""

    steps: slice
    indices: Tensor  # (steps, rows), all inside the data
    poison: Tensor  # for each step: NaN if it named a row outside the data, else 0

    def rows_of(self, data: Tensor) -> Tensor:
        return data.index_select(0, self.indices.flatten()).view(*self.indices.shape, data.shape[1])


def stretches(data: Tensor, order: Tensor, steps: int, products: int) -> Iterator[Stretch]:
    """The batches are those of torch.tensor_split: first some with one row more, then the rest."""
    short, longer = divmod(len(order), steps)
    inside = order.clamp(0, max(len(data) - 1, 0))
    poison = torch.where(inside == order, 0.0, torch.nan).float()
    step = start = 0
    for rows, count in ((short + 1, longer), (short, steps - longer)):
        for length in graph_lengths(count, products, longest=_GATHERED_VALUES // max(rows * data.shape[1], 1)):
            part = slice(start, start + length * rows)
            yield Stretch(
                slice(step, step + length), inside[part].view(length, rows), poison[part].view(length, rows).sum(1)
            )
            step, start = step + length, part.stop
