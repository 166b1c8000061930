"""Checks a user's rows, and applies a function to them a chunk at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data
from torch import Tensor

from fastrbm.data.checks import check_values, check_weights
from fastrbm.data.sources import Source
from fastrbm.runtime.arrays import like
from fastrbm.runtime.devices import home_of, require_memory
from fastrbm_kernels.precision import full_precision


def map_rows(
    function: Callable[[Tensor], Tensor],
    data: Any,
    source: Source,
    *,
    device: torch.device,
    widest: int,
    unit_interval: bool,
    allow_nan: bool = False,
    keep_bool: bool = False,
) -> Tensor:
    """Applies `function` in fp32, or in fp64 to fp64. `source` is the opened `data`, where the result goes too."""
    dtype = torch.bool if keep_bool and source.dtype == torch.bool else torch.promote_types(source.dtype, torch.float32)
    home = home_of(data)
    result = None
    with full_precision():
        for rows, chunk in source.chunks(device, widest):
            check_values(chunk, rows.start, "X", unit_interval, allow_nan)
            values = function(chunk.to(dtype))
            if result is None:
                require_memory(home, {"the number of rows in one call": source.rows * values[0].nbytes})
                result = values.new_empty((source.rows, *values.shape[1:]), device=home)
            result[rows] = values
    assert result is not None
    return result


def transformer_output(estimator: BaseEstimator, X: Any, values: Tensor) -> Any:
    """In X's kind of array, unless scikit-learn is to make a data frame of it, which it cannot from a GPU."""
    container = getattr(estimator, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
    return like(X if container == "default" else None, values)


def check_features(estimator: BaseEstimator | None, X: Any, source: Source) -> None:
    """scikit-learn's check of the width and column names. With no estimator, that a new one could take them."""
    if estimator is None:
        record_features(BaseEstimator(), X, source)
    else:
        validate_data(estimator, _stand_in(X, source), reset=False, skip_check_array=True)


def record_features(estimator: BaseEstimator, X: Any, source: Source) -> None:
    validate_data(estimator, _stand_in(X, source), reset=True, skip_check_array=True)


def _stand_in(X: Any, source: Source) -> Any:
    return X if hasattr(X, "columns") else np.empty((0, source.width))


def check_same_columns(X: Any, validation: Any) -> None:
    if hasattr(X, "columns") and hasattr(validation, "columns") and list(X.columns) != list(validation.columns):
        raise ValueError("validation has other columns than X, or another order; pass validation[X.columns].")


def weighted_mean(values: Tensor, sample_weight: Any) -> float:
    return float(np.average(values.cpu().double().numpy(), weights=check_weights(sample_weight, len(values))))
