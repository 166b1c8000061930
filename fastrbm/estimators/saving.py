"""What every estimator puts in a model file, whatever it has learnt."""

from typing import Any

import numpy as np

from fastrbm.storage.saved import SavedModel


def _setting(value: Any) -> Any:
    if hasattr(value, "_saved"):
        return value._saved()
    if isinstance(value, (list, tuple, range, np.ndarray)):
        return [_setting(item) for item in value]
    if isinstance(value, (np.random.RandomState, np.random.Generator)):
        return None  # the seed drawn from it is saved with the run
    return value.item() if isinstance(value, np.generic) else value


def saved_settings(estimator: Any, kind: str) -> SavedModel:
    """`kind` is fastrbm's own class, of which the estimator may be a user's subclass."""
    parameters = estimator.get_params(deep=False)
    model = SavedModel(
        kind,
        settings={name: _setting(value) for name, value in parameters.items() if name != "device"},
        preprocessing=estimator.preprocessing,
    )
    if estimator.__sklearn_is_fitted__():
        model.features = estimator.n_features_in_
        model.feature_names = list(getattr(estimator, "feature_names_in_", []))
    return model
