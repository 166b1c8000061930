"""Other libraries' arrays as tensors, and back, through DLPack and with no copy."""

import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Its thread starts with the first array that it is given.
_holder = ThreadPoolExecutor(1, "fastrbm-hold")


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


def _wait_holding(event: "torch.cuda.Event", tensors: list[Tensor]) -> None:
    with torch.cuda.device(tensors[0].device):
        event.synchronize()


def hold_until_read(arrays: Iterable[Any]) -> None:
    """Keeps other libraries' GPU arrays alive until the work queued so far is done.

    Their allocators know nothing of PyTorch's stream, and would hand out memory that a kernel has yet to read.
    """
    tensors = [as_tensor(array) for array in arrays if not isinstance(array, Tensor) and is_foreign(array)]
    if tensors and tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
        _holder.submit(_wait_holding, torch.cuda.current_stream(tensors[0].device).record_event(), tensors)


def as_kind_of(original: Any, tensor: Tensor) -> Any:
    """`tensor` as the same kind of array as `original`, on the same device. Anything else gets NumPy."""
    if isinstance(original, Tensor):
        return tensor.to(original.device)
    if is_foreign(original):
        standard = hasattr(original, "__array_namespace__")
        library = original.__array_namespace__() if standard else sys.modules[type(original).__module__.split(".")[0]]
        tensor = tensor.detach().to(as_tensor(original).device).contiguous()
        # PyTorch exports only from the current device.
        with torch.cuda.device(tensor.device.index if tensor.is_cuda else -1):
            return library.from_dlpack(tensor)
    return tensor.detach().cpu().numpy()


def like(original: Any, result: Tensor) -> Any:
    """`as_kind_of`, for a result that the device may still be computing from `original`."""
    hold_until_read([original])
    return as_kind_of(original, result)
