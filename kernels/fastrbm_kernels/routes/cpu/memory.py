"""The kernels' arrays: views of tensors, and scratch space."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from fastrbm_kernels.routes.cpu.instructions import LANES

Space = TypeVar("Space")
_CACHE_LINE = 64
# Scratch space up to this size is kept for the next call. A larger one takes little time to make, beside its work.
_MOST_KEPT_BYTES = 2**25
_MOST_KEPT_SPACES = 4


class _Kept(threading.local):
    def __init__(self) -> None:
        self.spaces: dict[Hashable, Any] = {}


_kept = _Kept()


def vectors_for(count: int) -> int:
    return -(-count // LANES)


def padded(count: int) -> int:
    return vectors_for(count) * LANES


def zeros(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """It starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def padded_copy(array: np.ndarray) -> np.ndarray:
    """In float32, with zeros after its last axis."""
    copy = np.zeros((*array.shape[:-1], padded(array.shape[-1])), np.float32)
    copy[..., : array.shape[-1]] = array
    return copy


def as_array(tensor: Tensor) -> np.ndarray:
    """It shares the memory of a contiguous tensor."""
    return tensor.contiguous().numpy(force=True)


def as_bytes(states: Tensor) -> np.ndarray:
    return as_array(states).view(np.uint8)


def _size(space: Any) -> int:
    return sum(map(_size, space)) if isinstance(space, tuple | list) else getattr(space, "nbytes", 0)


def reused(make: Callable[..., Space], *sizes: Hashable) -> Space:
    """`make(*sizes)`, or what this thread's earlier call left in it."""
    spaces, key = _kept.spaces, (make, *sizes)
    space = spaces.pop(key, None)
    if space is None:
        space = make(*sizes)
        if _size(space) > _MOST_KEPT_BYTES:
            return space
    spaces[key] = space
    if len(spaces) > _MOST_KEPT_SPACES:
        del spaces[next(iter(spaces))]
    return space
