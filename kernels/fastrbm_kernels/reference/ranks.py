"""Sums over ranks, packed so that one message carries them all."""

import torch
from torch import Tensor

from fastrbm_kernels.state import AllReduce


def join(tensors: list[Tensor], counts: list[float], all_reduce: AllReduce | None) -> list[float]:
    """Sums `tensors` over the ranks in place, and returns the sums of `counts`."""
    if all_reduce is None:
        return counts
    packed = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_tensor(counts)])
    all_reduce(packed)
    *sums, totals = packed.split([*(tensor.numel() for tensor in tensors), len(counts)])
    for tensor, total in zip(tensors, sums, strict=True):
        tensor.copy_(total.view_as(tensor))
    return totals.tolist()
