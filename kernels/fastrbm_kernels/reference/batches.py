"""The rows of each step."""

from collections.abc import Iterator

import torch
from torch import Tensor


def batches(data: Tensor, order: Tensor, steps: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """The rows that near-equal slices of `order` name. An index outside the data gives a row of infinities."""
    inside = order.clamp(0, max(len(data) - 1, 0))
    all_inside = torch.equal(inside, order)
    for read, named in zip(inside.tensor_split(steps), order.tensor_split(steps), strict=True):
        batch = data.index_select(0, read).to(dtype)
        yield batch if all_inside else batch.masked_fill((read != named)[:, None], torch.inf)


def check_order(order: Tensor, data: Tensor) -> None:
    """On a CPU a look at the indices costs no wait, so a bad one can be an error."""
    indices = order.numpy(force=True)
    for index in (indices.min(), indices.max()) if len(indices) else ():
        if not 0 <= index < len(data):
            raise IndexError(f"order holds the index {index}, but data has {len(data)} rows.")
