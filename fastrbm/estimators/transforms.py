"""The passes up and down that every kind of RBM has."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.estimators.base import LayerEstimator
from fastrbm.estimators.rows import map_rows, transformer_output
from fastrbm.inference.sparse import sparse_hidden_sums


def hidden_activations(model: LayerEstimator, X: Any, source: Source, up: Callable[[Tensor], Tensor]) -> Any:
    """`source` is the opened X, and `up` serves its dense rows."""
    layer = model._learner.layer
    if sums := sparse_hidden_sums(source, layer.parameters, model._settings_type.unit_interval):
        values = map_rows(layer.hidden_units.mean, X, sums, device=sums.device, widest=1, unit_interval=False)
    else:
        values = model._map_rows(up, X, source, allow_nan=model._settings_type.takes_missing)
    return transformer_output(model, X, values)


def visible_means(model: LayerEstimator, hidden: Any) -> Tensor:
    layer = model._placed(near=device_of(hidden)).layer
    source = open_source(hidden)
    if source.width != model._n_features_out:
        raise ValueError(f"X has {source.width} features, but the model has {model._n_features_out} hidden units.")
    return model._map_rows(layer.down, hidden, source)
