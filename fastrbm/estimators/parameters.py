"""A model's parameters as users give and take them."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data.checks import check_values, open_column
from fastrbm.data.sources import open_source
from fastrbm.runtime import edits
from fastrbm.runtime.devices import CPU


def checked_matrix(values: Any, name: str) -> Tensor:
    """A float32 copy on the host."""
    tensor = open_source(values, name).gathered(CPU)
    check_values(tensor, 0, name, unit_interval=False)
    return tensor.to(torch.float32, copy=True)


def checked_vector(values: Any, name: str, length: int) -> Tensor:
    if tuple(np.shape(values)) != (length,):
        raise ValueError(f"{name} has shape {tuple(np.shape(values))}; it must be {(length,)}.")
    return checked_matrix(open_column(values, name), name).reshape(length)


def exposed(field: str, doc: str) -> Any:
    """A field of Parameters as a NumPy array, transposed, which can be assigned to or edited in place."""

    def get(estimator: Any) -> np.ndarray:
        check_is_fitted(estimator)
        return edits.lend(getattr(estimator._learner.parameters, field))

    def put(estimator: Any, values: Any) -> None:
        if field == "weight":
            estimator._assign(field, checked_matrix(values, field).T.contiguous())
        else:
            estimator._assign(field, checked_vector(values, field, len(values)))

    return property(get, put, doc=doc)
