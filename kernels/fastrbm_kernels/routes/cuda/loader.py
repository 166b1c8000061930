"""Compiles the .cu files with CuPy's NVRTC, and launches them on PyTorch's tensors and current stream."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    constants: tuple[tuple[str, int | float | str], ...]
    cluster_blocks: int = 1
    cooperative: bool = False

    @property
    def source(self) -> str:
        """With the headers written out: CuPy's disk cache would not notice a change in an included file."""
        folder = files("fastrbm_kernels.routes.cuda")
        text = (folder / f"{self.name}.cu").read_text()
        return re.sub(r'^#include "(.+)"$', lambda line: (folder / line[1]).read_text(), text, flags=re.MULTILINE)

    @property
    def options(self) -> tuple[str, ...]:
        constants = (("THREADS", self.threads), ("CLUSTER_BLOCKS", self.cluster_blocks), *self.constants)
        return "--std=c++17", *(f"-D{name}={value}{'f' * isinstance(value, float)}" for name, value in constants)


@cache
def available() -> bool:
    """Whether there is an NVIDIA GPU, and a CuPy that can compile for it."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return False
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()  # NVRTC is a library apart, which CuPy loads only now
    except (ImportError, OSError, RuntimeError):
        return False
    return hasattr(cupy.cuda.Stream, "from_external")


@cache
def _compiled(kernel: Kernel, device: int) -> Any:
    """Built once for each device, because a function's attributes belong to the device that it was loaded on."""
    import cupy

    function = cupy.RawKernel(kernel.source, kernel.name, kernel.options, enable_cooperative_groups=kernel.cooperative)
    function.max_dynamic_shared_size_bytes = cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]
    if kernel.cluster_blocks > _LARGEST_PORTABLE_CLUSTER:
        cupy.cuda.driver.funcSetAttribute(function.kernel.ptr, _ALLOW_LARGER_CLUSTERS, 1)
    return function


def submit(kernel: Kernel, blocks: int, shared_bytes: int, arguments: tuple[np.generic, ...]) -> None:
    """The only step of a launch that needs a GPU, and so the one that tests replace."""
    import cupy

    device = torch.cuda.current_device()
    with cupy.cuda.Device(device), cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        _compiled(kernel, device)((blocks,), (kernel.threads,), arguments, shared_mem=shared_bytes)


def packed(value: Tensor | int | float) -> np.generic:
    if isinstance(value, Tensor):
        return np.uint64(value.data_ptr())
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def launch(kernel: Kernel, blocks: int, shared_bytes: int, arguments: tuple[Tensor | int | float, ...]) -> None:
    """A tensor is passed as its address, an int as `i64` and a float as `float`."""
    submit(kernel, blocks, shared_bytes, tuple(map(packed, arguments)))
