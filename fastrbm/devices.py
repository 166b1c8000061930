"""Which device a model runs on, and whether a job fits there."""

import numpy as np
import psutil
import torch
from torch import Tensor

from fastrbm.errors import TooLargeError


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={name!r} was asked for, but PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "GPUs. Use device='cpu' or 'auto', or install a CUDA build of PyTorch."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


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
