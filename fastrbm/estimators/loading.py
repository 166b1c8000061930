"""From a model file back to its estimator."""

from typing import Any

import numpy as np
import torch

from fastrbm.estimators.bernoulli_rbm import BernoulliRBM
from fastrbm.estimators.rbm import RBM
from fastrbm.estimators.relu_layer import ReluLayer
from fastrbm.estimators.relu_rbm import ReluRBM
from fastrbm.estimators.stack import DeepBeliefNetwork
from fastrbm.storage.container import FilePath, read
from fastrbm.storage.saved import SavedModel

_CLASSES: dict[str, Any] = {kind._kind: kind for kind in (ReluRBM, ReluLayer, BernoulliRBM, RBM, DeepBeliefNetwork)}


def _restored(value: Any, device: str | torch.device) -> Any:
    if isinstance(value, list):
        return [_restored(item, device) for item in value]
    if not isinstance(value, SavedModel):
        return value
    settings = {name: _restored(setting, device) for name, setting in value.settings.items()}
    estimator = _CLASSES[value.kind](**settings, device=device)
    if value.preprocessing is not None:
        estimator.preprocessing = value.preprocessing
    if value.features is not None:
        estimator.n_features_in_ = value.features
    if value.feature_names:
        estimator.feature_names_in_ = np.array(value.feature_names, dtype=object)
    if value.layers:
        estimator._layers = _restored(value.layers, device)
    if value.learner is not None:
        estimator._learner = value.learner
        estimator._progress = value.progress
    return estimator


def load(path: FilePath, device: str | torch.device = "auto") -> Any:
    """The estimator in a model file. Nothing in the file is executed.

    Args:
        path: A file written by `save`, or a checkpoint.
        device: The estimator's `device`, which files do not hold.

    Raises:
        ValueError: The file is damaged, is not a model, or is from a newer fastrbm.

    Example:
        >>> fastrbm.ReluRBM(4, n_iter=2).fit(np.eye(8)).save("model.safetensors")
        >>> fastrbm.load("model.safetensors").components_.shape
        (4, 8)
    """
    return _restored(read(path), device)
