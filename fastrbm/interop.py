"""Bernoulli RBMs to and from scikit-learn, rbms and learnergy, and Potts ones to and from rbms.

Parameters are copied, never shared.
"""

from typing import Any

import numpy as np
import torch

from fastrbm.data.columns import Categories
from fastrbm.data.schema import Schema
from fastrbm.estimators.bernoulli_rbm import BernoulliRBM
from fastrbm.estimators.rbm import RBM

__all__ = ["from_learnergy", "from_rbms", "from_sklearn", "to_learnergy", "to_rbms", "to_sklearn"]


def _require(model: Any, *class_names: str) -> None:
    """These libraries' Gaussian, Ising and Potts models have the same attributes, but are other distributions."""
    if type(model).__name__ not in class_names:
        raise ValueError(f"Only a Bernoulli RBM ({' or '.join(class_names)}) converts; got a {type(model).__name__}.")


def _copies(model: Any, kind: type = BernoulliRBM) -> list[torch.Tensor]:
    if not issubclass(type(model), kind):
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


def _from_potts(model: Any, alphabet: str | None, params: dict[str, Any]) -> RBM:
    sites, codes, _ = model.weight_matrix.shape
    alphabet = {21: "-ACDEFGHIKLMNPQRSTVWY"}.get(codes) if alphabet is None else alphabet
    if alphabet and not (len(set(alphabet.upper())) == len(alphabet) == codes and alphabet.isascii()):
        raise ValueError(f"alphabet must have the model's {codes} different letters; got {alphabet!r}.")
    numbered = [Categories(site, "categorical", "int64", tuple(range(codes))) for site in range(sites)]
    schema = Schema.of_alignment(sites, alphabet.upper()) if alphabet else Schema(numbered, "array")
    flat = BernoulliRBM.from_parameters(model.weight_matrix.flatten(0, 1), model.vbias.flatten(), model.hbias, **params)
    ours = RBM(**flat.get_params())
    ours._learner, ours._given_gpu_data, ours.n_features_in_ = flat._learner, flat._given_gpu_data, sites
    ours._learner.schema = schema
    return ours


def from_rbms(model: Any, alphabet: str | None = None, **params: Any) -> Any:
    """A `fastrbm.BernoulliRBM`, or for a Potts model a `fastrbm.RBM`, with a copy of the model's parameters.

    Args:
        model: A `BBRBM` or `PBRBM` of the rbms package.
        alphabet: A Potts model's letters, in order. By default 21 states are amino acids, and others are numbers.
        params: The new estimator's settings.

    Example:
        >>> theirs = fastrbm.interop.to_rbms(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)))
        >>> fastrbm.interop.from_rbms(theirs).sample(3).shape
        (3, 8)
    """
    if type(model).__name__ == "PBRBM":
        return _from_potts(model, alphabet, params)
    _require(model, "BBRBM")
    return BernoulliRBM.from_parameters(model.weight_matrix, model.vbias, model.hbias, **params)


def to_rbms(model: BernoulliRBM | RBM) -> Any:
    """A `BBRBM` or `PBRBM` of the rbms package with a copy of the model's parameters.

    Args:
        model: A fitted `fastrbm.BernoulliRBM`, or an `RBM` whose columns all have the same categories.

    Example:
        >>> fastrbm.interop.to_rbms(fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8))).weight_matrix.shape
        torch.Size([8, 4])
    """
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.potts_bernoulli.classes import PBRBM

    if not isinstance(model, RBM):
        return BBRBM(*_copies(model))
    columns = model._schema.columns
    if (
        any(column.kind != "categorical" for column in columns)
        or len({getattr(column, "values", ()) for column in columns}) > 1
    ):
        raise ValueError("An RBM converts to a Potts model only if its columns all have the same categories.")
    weight, visible_bias, hidden_bias = _copies(model, RBM)
    return PBRBM(weight.unflatten(0, (len(columns), -1)), visible_bias.view(len(columns), -1), hidden_bias)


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
