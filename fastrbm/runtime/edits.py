"""Lets a program edit a parameter in place through NumPy, wherever the parameter lives.

On a CPU the array is the parameter's own memory. From a GPU it is a copy on loan, whose edits are carried back before
the parameter is next used. The records are kept by tensor, so they end when a parameter is replaced or pickled.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


@dataclass
class _Loan:
    array: weakref.ref[np.ndarray]  # it lives for as long as any view of it
    values: Tensor  # the array's memory, in the parameter's shape
    agreed: Tensor | None  # those values when the parameter last had them; None if it is the same memory


_loans = WeakIdKeyDictionary()
_as_trained = WeakIdKeyDictionary()


def lend(parameter: Tensor) -> np.ndarray:
    """The parameter's transpose."""
    _collect(parameter)
    values = parameter.detach().cpu()
    loan = _loans.get(parameter)
    array = loan.array() if loan else None
    if array is not None and (loan.agreed is None or torch.equal(loan.agreed, values)):
        return array
    _recall(parameter)
    array = values.t().numpy()
    _loans[parameter] = _Loan(weakref.ref(array), values, agreed=values.clone() if parameter.is_cuda else None)
    return array


def collect(parameters: Iterable[Tensor]) -> None:
    """Carries back any edits. The device is not touched unless there are some."""
    for parameter in parameters:
        _collect(parameter)


def _collect(parameter: Tensor) -> None:
    loan = _loans.get(parameter)
    if loan is None:
        return
    # Looked at first, since an array that is already gone can have no later edit.
    if loan.array() is None:
        _loans.pop(parameter, None)
    if loan.agreed is not None and not torch.equal(loan.agreed, loan.values):
        with torch.inference_mode():  # the one mode in which every tensor can be written
            parameter.copy_(loan.values)
            loan.agreed.copy_(loan.values)
        _as_trained.pop(parameter, None)


def must_move(tensor: Tensor, device: torch.device) -> bool:
    """One that was made in inference mode could not be trained outside it."""
    return tensor.device != device or (tensor.is_inference() and not torch.is_inference_mode_enabled())


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """An ordinary tensor on `device`, with the edits so far. An array on loan goes on standing for it."""
    _collect(tensor)
    if not must_move(tensor, device):
        return tensor
    with torch.inference_mode(False):
        result = tensor.to(device, copy=True)
    if loan := _loans.pop(tensor, None):
        _loans[result] = _Loan(loan.array, loan.values, agreed=loan.values.clone())
    return result


def _recall(parameter: Tensor) -> None:
    loan = _loans.get(parameter)
    if loan is not None and loan.agreed is not None:
        del _loans[parameter]
        if (array := loan.array()) is not None:
            array.flags.writeable = False


def recall(parameters: Iterable[Tensor]) -> None:
    """Training has left the copies behind. They turn read-only, so that an edit fails and is not silently lost."""
    for parameter in parameters:
        _recall(parameter)


def mark_as_trained(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        _as_trained[parameter] = True


def surely_unedited(parameters: Iterable[Tensor]) -> bool:
    """Since training. It saves a GPU the waits of a comparison; a CPU's memory can change unseen."""
    return all(parameter.is_cuda and parameter in _as_trained for parameter in parameters)
