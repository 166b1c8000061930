"""Other libraries' arrays as tensors, and back, through DLPack and with no copy."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_foreign(array: Any) -> bool:
    """A CuPy, JAX or other DLPack array that is neither PyTorch's nor NumPy's."""
    return hasattr(array, "__dlpack__") and not isinstance(array, (Tensor, np.ndarray))


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"Expected a PyTorch, NumPy, CuPy or JAX array; got {type(array).__name__}.")
    # PyTorch aborts the process on a negative stride.
    if any(stride < 0 for stride in getattr(array, "strides", ())):
        raise ValueError("An array has a negative stride; pass a contiguous copy.")
    return torch.from_dlpack(array)


def as_writable(array: Any) -> Tensor:
    """The array itself, or a copy if it is immutable, as JAX's are."""
    if isinstance(array, Tensor):
        return array
    # CuPy's flags have no "writeable", as all its arrays are. JAX's arrays have no flags.
    writable = hasattr(array, "flags") and getattr(array.flags, "writeable", True)
    return as_tensor(array) if writable else as_tensor(array).clone()


def like(original: Any, tensor: Tensor) -> Any:
    """`tensor` as the same kind of array as `original`, on the same device. Anything else gets NumPy."""
    if isinstance(original, Tensor):
        return tensor.to(original.device)
    if is_foreign(original):
        standard = hasattr(original, "__array_namespace__")
        library = original.__array_namespace__() if standard else sys.modules[type(original).__module__.split(".")[0]]
        return library.from_dlpack(tensor.detach().to(as_tensor(original).device).contiguous())
    return tensor.detach().cpu().numpy()
