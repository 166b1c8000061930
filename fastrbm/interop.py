"""Bernoulli RBMs to and from scikit-learn, rbms and learnergy. Parameters are copied, never shared."""

from typing import Any

import numpy as np
import torch

from fastrbm.estimators.bernoulli_rbm import BernoulliRBM

__all__ = ["from_learnergy", "from_rbms", "from_sklearn", "to_learnergy", "to_rbms", "to_sklearn"]


def _require(model: Any, *class_names: str) -> None:
    """These libraries' Gaussian, Ising and Potts models have the same attributes, but are other distributions."""
    if type(model).__name__ not in class_names:
        raise ValueError(f"Only a Bernoulli RBM ({' or '.join(class_names)}) converts; got a {type(model).__name__}.")


def _copies(model: BernoulliRBM) -> list[torch.Tensor]:
    if not isinstance(model, BernoulliRBM):
        raise ValueError(f"Only a fastrbm.BernoulliRBM converts; got a {type(model).__name__}.")
    device = model._handover_device()
    return [tensor.to(device, copy=True) for tensor in model._placed().parameters]


def from_sklearn(model: Any, **params: Any) -> BernoulliRBM:
    """A `fastrbm.BernoulliRBM` with a copy of the model's parameters.

    Args:
        model: A fitted `sklearn.neural_network.BernoulliRBM`.
        params: The new estimator's settings.

    Example:
        >>> theirs = fastrbm.interop.to_sklearn(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)))
        >>> fastrbm.interop.from_sklearn(theirs).sample(3).shape
        (3, 8)
    """
    _require(model, "BernoulliRBM")
    if not hasattr(model, "components_"):
        raise ValueError("The scikit-learn model is not fitted.")
    return BernoulliRBM.from_parameters(
        model.components_.T, model.intercept_visible_, model.intercept_hidden_, **params
    )


def to_sklearn(model: BernoulliRBM, **params: Any) -> Any:
    """A `sklearn.neural_network.BernoulliRBM` with a copy of the model's parameters.

    Args:
        model: A fitted `fastrbm.BernoulliRBM`.
        params: Settings of the scikit-learn model.

    Example:
        >>> fastrbm.interop.to_sklearn(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8))).components_.shape
        (4, 8)
    """
    from sklearn.neural_network import BernoulliRBM as Theirs

    weight, visible_bias, hidden_bias = (tensor.cpu().double().numpy() for tensor in _copies(model))
    theirs = Theirs(weight.shape[1], **params)
    theirs.components_, theirs.intercept_visible_, theirs.intercept_hidden_ = weight.T, visible_bias, hidden_bias
    theirs.n_features_in_, theirs._n_features_out = weight.shape
    theirs.h_samples_ = np.zeros((theirs.batch_size, weight.shape[1]))
    return theirs


def from_rbms(model: Any, **params: Any) -> BernoulliRBM:
    """A `fastrbm.BernoulliRBM` with a copy of the model's parameters.

    Args:
        model: A `BBRBM` of the rbms package.
        params: The new estimator's settings.

    Example:
        >>> theirs = fastrbm.interop.to_rbms(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)))
        >>> fastrbm.interop.from_rbms(theirs).sample(3).shape
        (3, 8)
    """
    _require(model, "BBRBM")
    return BernoulliRBM.from_parameters(model.weight_matrix, model.vbias, model.hbias, **params)


def to_rbms(model: BernoulliRBM) -> Any:
    """A `BBRBM` of the rbms package with a copy of the model's parameters.

    Args:
        model: A fitted `fastrbm.BernoulliRBM`.

    Example:
        >>> fastrbm.interop.to_rbms(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8))).weight_matrix.shape
        torch.Size([8, 4])
    """
    from rbms.bernoulli_bernoulli.classes import BBRBM

    return BBRBM(*_copies(model))


def from_learnergy(model: Any, **params: Any) -> BernoulliRBM:
    """A `fastrbm.BernoulliRBM` with a copy of the model's parameters.

    Args:
        model: A `RBM` of the learnergy package.
        params: The new estimator's settings.

    Example:
        >>> theirs = fastrbm.interop.to_learnergy(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)))
        >>> fastrbm.interop.from_learnergy(theirs).sample(3).shape
        (3, 8)
    """
    _require(model, "RBM", "DropoutRBM", "DropConnectRBM")
    return BernoulliRBM.from_parameters(model.W, model.a, model.b, **params)


def to_learnergy(model: BernoulliRBM, **params: Any) -> Any:
    """An `RBM` of the learnergy package with a copy of the model's parameters.

    Args:
        model: A fitted `fastrbm.BernoulliRBM`.
        params: Settings of the learnergy model.

    Example:
        >>> fastrbm.interop.to_learnergy(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8))).W.shape
        torch.Size([8, 4])
    """
    from learnergy.models.bernoulli import RBM

    weight, visible_bias, hidden_bias = _copies(model)
    theirs = RBM(*weight.shape, **{"use_gpu": weight.is_cuda, **params})
    theirs.load_state_dict({"W": weight, "a": visible_bias, "b": hidden_bias})
    return theirs
