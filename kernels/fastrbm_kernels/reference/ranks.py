"""Sums over ranks, packed so that one message carries them all."""

import torch
from torch import Tensor

from fastrbm_kernels.state import AllReduce


def add_up(tensors: list[Tensor], all_reduce: AllReduce | None) -> None:
    """Replaces each tensor by its sum over the ranks."""
    if all_reduce is None:
        return
    packed = torch.cat([tensor.flatten() for tensor in tensors])
    all_reduce(packed)
    for tensor, total in zip(tensors, packed.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def join(tensors: list[Tensor], counts: list[float], all_reduce: AllReduce | None) -> list[float]:
    """`add_up`, which also returns the sums of `counts`."""
    if all_reduce is None:
        return counts
    totals = tensors[0].new_tensor(counts)
    add_up([*tensors, totals], all_reduce)
    return totals.tolist()
