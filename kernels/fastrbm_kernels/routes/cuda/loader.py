"""Compiles the .cu files with CuPy's NVRTC, and launches them on PyTorch's tensors and current stream."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

Constants = tuple[tuple[str, int | float | str], ...]
Arguments = tuple[Tensor | int | float, ...]

# The structs of numbers.cuh.
ELEMENTS = {
    torch.float32: "Float32",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.uint8: "UInt8",
    torch.bool: "UInt8",
}

_LARGEST_PORTABLE_CLUSTER = 8
_ALLOW_LARGER_CLUSTERS = 14  # CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED


@dataclass(frozen=True)
class Kernel:
    """One build of the function `name` in `name`.cu. A `cooperative` launch runs all its blocks at once, or fails."""

    name: str
    threads: int
    constants: Constants
    cluster_blocks: int = 1
    cooperative: bool = False
    # A wait that polls this often traps. A poll goes to the L2 cache and back, so that is ten seconds or more.
    most_polls: int = 2**27

    @property
    def source(self) -> str:
        """With the headers written out: CuPy's disk cache would not notice a change in an included file."""
        folder = files("fastrbm_kernels.routes.cuda")
        text = (folder / f"{self.name}.cu").read_text()
        return re.sub(r'^#include "(.+)"$', lambda line: (folder / line[1]).read_text(), text, flags=re.MULTILINE)

    @property
    def options(self) -> tuple[str, ...]:
        own = ("THREADS", self.threads), ("CLUSTER_BLOCKS", self.cluster_blocks), ("MOST_POLLS", self.most_polls)
        constants = own + self.constants
        return "--std=c++17", *(f"-D{name}={value}{'f' * isinstance(value, float)}" for name, value in constants)

    @cached_property
    def _hash(self) -> int:
        return hash((self.name, self.constants))

    def __hash__(self) -> int:
        """Every launch looks its kernel up."""
        return self._hash


@cache
def _compiled(kernel: Kernel, device: int) -> Any:
    """Built once for each device, because a function's attributes belong to the device that it was loaded on.

    A cooperative launch needs no special build. Asking RawKernel for one would link CUDA's device runtime, which CuPy
    cannot always find, so the launch goes to the function inside it.
    """
    import cupy

    raw = cupy.RawKernel(kernel.source, kernel.name, kernel.options)
    raw.max_dynamic_shared_size_bytes = cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]
    if kernel.cluster_blocks > _LARGEST_PORTABLE_CLUSTER:
        cupy.cuda.driver.funcSetAttribute(raw.kernel.ptr, _ALLOW_LARGER_CLUSTERS, 1)
    return raw.kernel


def submit(kernel: Kernel, blocks: int, shared_bytes: int, arguments: tuple[np.generic, ...], device: int) -> None:
    """The only step of a launch that needs a GPU, and so the one that tests replace."""
    import cupy

    # CuPy follows PyTorch's switch. Its own would make a context on the former device when it switched back.
    with torch.cuda.device(device):
        _compiled(kernel, device)(
            (blocks,),
            (kernel.threads,),
            arguments,
            shared_mem=shared_bytes,
            stream=cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)),
            enable_cooperative_groups=kernel.cooperative,
        )


def packed(value: Tensor | int | float) -> np.generic:
    if isinstance(value, Tensor):
        return np.uint64(value.data_ptr())
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def launch(kernel: Kernel, blocks: int, shared_bytes: int, arguments: Arguments) -> None:
    """Runs on the device of the first argument. A tensor is passed as its address, an int as `i64`."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    submit(kernel, blocks, shared_bytes, tuple(map(packed, arguments)), first.get_device())


def scratch(size: int, *, like: Tensor) -> Tensor:
    """Cleared bytes for one launch, so that launches on other streams and replays of a graph never see old ones."""
    return like.new_zeros(size, dtype=torch.uint8)
