"""Which device a model runs on, and whether a job fits there."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.dlpack import DLDeviceType

from fastrbm.errors import TooLargeError
from fastrbm.runtime.arrays import is_foreign

CPU = torch.device("cpu")


def _is_missing(device: torch.device) -> bool:
    return device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()


def home_of(data: Any) -> torch.device:
    """The GPU that holds a user's array. For anything else, the host."""
    if isinstance(data, Tensor):
        return data.device
    if is_foreign(data):
        kind, index = data.__dlpack_device__()
        if kind in (DLDeviceType.kDLCUDA, DLDeviceType.kDLCUDAManaged):
            return torch.device("cuda", index)
    return CPU


def resolve_device(name: str | torch.device, near: Iterable[torch.device] = (), required: bool = True) -> torch.device:
    """The name "auto" means the first GPU among `near`, else the current one. So does a missing GPU not `required`."""
    if name == "auto":
        default = "cuda" if torch.cuda.is_available() else "cpu"
        name = next((device for device in near if device.type == "cuda"), default)
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    if _is_missing(device) and not required:
        return resolve_device("auto", near)
    if _is_missing(device):
        raise ValueError(
            f"device={name!r} was asked for, but PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "GPUs. Use device='cpu' or 'auto', or install a CUDA build of PyTorch."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_for_handover(name: str | torch.device, own: torch.device, data_on_gpu: bool) -> torch.device:
    """Where a network made from a model goes. A program that neither named a GPU nor used one may know of none."""
    return own if name != "auto" or data_on_gpu else torch.get_default_device()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait for the device. CUDA stages pageable memory before it returns, so the array may then be freed."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(device: torch.device, needs: dict[str, int]) -> None:
    """`needs` maps the setting to lower to the bytes that it costs."""
    total, free = sum(needs.values()), free_bytes(device)
    if total > free:
        raise TooLargeError(
            f"This job needs about {total / 2**30:,.1f} GiB of memory on {device}, where {free / 2**30:,.1f} GiB is "
            f"free. Lower {max(needs, key=needs.__getitem__)}."
        )
