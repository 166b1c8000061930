"""Keeps the host from running far ahead of a GPU. Ctrl-C cannot end a wait, so it must never be a long one."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

Item = TypeVar("Item")


def steps_between_waits(device: torch.device, products: int, rows: int, weights: int) -> int:
    """Aims at 50 ms on a GPU, for Ctrl-C and display watchdogs. A count, not a clock, so that ranks agree."""
    if device.type == "cuda":
        return max(int(0.05 / (products * (5e-6 + 2 * (rows + 64) * weights / 1e14))), 1)
    return max(int(0.2 / (products * (1e-5 + 2 * (rows + 16) * weights / 4e11))), 1)


def paced(items: Iterable[Item], device: torch.device, every: int = 1) -> Iterator[Item]:
    """For a loop that queues work. After `every` items it waits for the group before last, so the GPU stays busy."""
    before_last = None
    for index, item in enumerate(items):
        if device.type == "cuda" and index > 0 and index % every == 0:
            last = torch.cuda.current_stream(device).record_event()
            if before_last is not None:
                with torch.cuda.device(device):  # or the wait could make a context on the current GPU
                    before_last.synchronize()
            before_last = last
        yield item
