"""This process's place in a torch.distributed job."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastrbm.runtime.devices import resolve_device
from fastrbm_kernels.state import CHAIN_ALIGNMENT, AllReduce


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def _reduced(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, operation)
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._reduced(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._reduced(tensor, dist.ReduceOp.MAX)

    @property
    def all_reduce(self) -> AllReduce | None:
        """As a route takes it."""
        return dist.all_reduce if self.size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share_of_chains(self, chains: int) -> slice:
        """Shares start on a boundary of the random stream, so each chain draws what it would on one process."""
        blocks = -(-chains // CHAIN_ALIGNMENT)
        start, stop = (blocks * rank // self.size * CHAIN_ALIGNMENT for rank in (self.rank, self.rank + 1))
        return slice(start, min(stop, chains))

    def most_chains_a_rank(self, chains: int) -> int:
        shares = (Ranks(rank, self.size).share_of_chains(chains) for rank in range(self.size))
        return max(share.stop - share.start for share in shares)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes an error on one rank an error on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(f"Rank {self.rank} failed: {error}")
            raise
        for failure in self.gather(None):
            if failure:
                raise ValueError(failure)


def _claim_device(name: str | torch.device, near: Iterable[torch.device]) -> torch.device:
    """This rank's device. Under torchrun, an unnumbered GPU means the one of this local rank."""
    if str(name) in ("auto", "cuda") and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        # A scheduler may show each task only its own GPU.
        name = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    device = resolve_device(name, near)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL gathers objects on the current GPU
    return device


def device_and_ranks(
    name: str | torch.device, distributed: bool, near: list[torch.device]
) -> tuple[torch.device, Ranks]:
    """Where a run trains, and with whom. It starts a process group if one is wanted and there is none."""
    if not distributed:
        return resolve_device(name, near), Ranks()
    device = _claim_device(name, near)
    if not dist.is_initialized():
        if "WORLD_SIZE" not in os.environ:
            raise ValueError("distributed=True needs a process group: start the script with torchrun, or set one up.")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device, Ranks(dist.get_rank(), dist.get_world_size())
