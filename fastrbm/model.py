"""A fitted layer: its parameters, the attributes that show them, and functions applied to rows a chunk at a time."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from fastrbm import edits, storage
from fastrbm.arrays import like
from fastrbm.data.checks import check_values, check_weights, open_column
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.devices import CPU, device_for_handover, home_of, require_memory, resolve_device
from fastrbm.training.course import Course
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.state import Parameters


def map_rows(
    function: Callable[[Tensor], Tensor],
    data: Any,
    source: Source,
    device: torch.device,
    widest: int,
    unit_interval: bool = False,
    allow_nan: bool = False,
    keep_bool: bool = False,
) -> Tensor:
    """Checks the rows and applies `function` in fp32, or in fp64 to fp64. Host data's result stays on the host."""
    dtype, result = torch.promote_types(source.dtype, torch.float32), None
    if keep_bool and source.dtype == torch.bool:
        dtype = torch.bool
    home = home_of(data)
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


def check_features(estimator: BaseEstimator, X: Any, source: Source, reset: bool = False) -> None:
    """scikit-learn's record and check of the width and column names."""
    stand_in = X if hasattr(X, "columns") else np.empty((0, source.width))
    validate_data(estimator, stand_in, reset=reset, skip_check_array=True)


def check_same_columns(X: Any, validation: Any) -> None:
    if hasattr(X, "columns") and hasattr(validation, "columns") and list(X.columns) != list(validation.columns):
        raise ValueError("validation has other columns than X, or another order; pass validation[X.columns].")


def weighted_mean(values: Tensor, sample_weight: Any) -> float:
    return float(np.average(values.cpu().double().numpy(), weights=check_weights(sample_weight, len(values))))


def _checked_copy(values: Any, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
    if shape is not None and tuple(np.shape(values)) != shape:
        raise ValueError(f"{name} has shape {tuple(np.shape(values))}; it must be {shape}.")
    tensor = (open_source if shape is None else open_column)(values, name).gathered(CPU)
    check_values(tensor, 0, name, unit_interval=False)
    return tensor.to(torch.float32, copy=True).reshape(shape or tensor.shape)


def _exposed(name: str) -> Any:
    """A parameter as a NumPy array, which can be assigned to or edited in place."""

    def get(model: "Model") -> np.ndarray:
        check_is_fitted(model)
        return edits.lend(model._tensors[name])

    def put(model: "Model", values: Any) -> None:
        tensor = _checked_copy(values, name, None if name == "weight" else (len(values),))
        tensor, tensors = tensor.T.contiguous() if name == "weight" else tensor, getattr(model, "_tensors", {})
        same_shape = name in tensors and tensors[name].shape == tensor.shape
        model._tensors = {**tensors, name: tensor}
        if model.__sklearn_is_fitted__() and not same_shape:  # another model, which the training state does not fit
            facts = getattr(model, "_facts", {})
            model._adopt({name: model._tensors[name] for name in Parameters._fields})
            model._facts.update({key: facts[key] for key in facts if key in model._facts})

    return property(get, put)


class Model(storage.Saved, BaseEstimator):
    n_components: Any
    device: str
    precision: str

    _tensors: dict[str, Tensor]  # the plain parameters, and whatever training needs
    _facts: dict[str, Any]  # what was decided from the data
    _course: Course | None
    _unit_interval = False
    _given_gpu_data = False
    _pickled_for: str | None = None  # the `device` of the model that this one is a pickle of

    components_ = _exposed("weight")
    intercept_hidden_ = _exposed("hidden_bias")
    intercept_visible_ = _exposed("visible_bias")

    @classmethod
    def from_parameters(cls, weight: Any, visible_bias: Any, hidden_bias: Any, **params: Any) -> Self:
        """A fitted model from a copy of these parameters. `weight` is (visible, hidden)."""
        matrix = _checked_copy(weight, "weight")
        model = cls(**{"n_components": matrix.shape[1], **params})
        if model.n_components != matrix.shape[1]:
            raise ValueError(f"n_components={model.n_components}, but weight has {matrix.shape[1]} columns.")
        model._check_settings()
        visible = _checked_copy(visible_bias, "visible_bias", tuple(matrix.shape[:1]))
        hidden = _checked_copy(hidden_bias, "hidden_bias", tuple(matrix.shape[1:]))
        model._adopt(Parameters(matrix, visible, hidden)._asdict())
        model._given_gpu_data = home_of(weight).type == "cuda"
        model._place(near=home_of(weight))
        return model

    def _adopt(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self._facts, self._course = tensors, self._facts_without_data(), None
        self.n_features_in_ = len(tensors["weight"])

    def _facts_without_data(self) -> dict[str, Any]:
        return {}

    def _check_settings(self) -> None:
        """Raises ValueError for an impossible setting."""

    @property
    def history_(self) -> dict[str, list[float]]:
        check_is_fitted(self)
        return {name: list(values) for name, values in (self._course.history if self._course else {}).items()}

    @property
    def n_iter_(self) -> int:
        check_is_fitted(self)
        return self._course.epoch if self._course else 0

    @property
    def diagnostics_(self) -> dict[str, list[int]]:
        """The constant features, and the hidden units that are dead or saturated, as of the last finished fit."""
        check_is_fitted(self)
        return self._facts.get("diagnostics", {})

    @property
    def _n_features_out(self) -> int:
        check_is_fitted(self)
        return self._tensors["weight"].shape[1]

    def __sklearn_is_fitted__(self) -> bool:
        return all(name in getattr(self, "_tensors", ()) for name in Parameters._fields)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.positive_only = True, self._unit_interval
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _parameters(self, like: Tensor | None = None) -> Parameters:
        """On the model's device, or as `like`'s type."""
        if like is not None:
            return Parameters(*(self._tensors[name].to(like) for name in Parameters._fields))
        return self._place()

    def _devices(self) -> list[torch.device]:
        return [self._tensors[name].device for name in Parameters._fields]

    def _place(self, near: torch.device = CPU) -> Parameters:
        """Moves the model to its device. "auto" follows data that are on a GPU, and else stays on the one it has."""
        check_is_fitted(self)
        # A pickle can be used on a machine that lacks its GPU, though not trained there under that setting.
        device = resolve_device(self.device, [near, *self._devices()], required=self.device != self._pickled_for)
        self._tensors.update({name: edits.moved(tensor, device) for name, tensor in self._tensors.items()})
        parameters = Parameters(*(self._tensors[name] for name in Parameters._fields))
        if parameters.weight.shape != (*parameters.visible_bias.shape, *parameters.hidden_bias.shape):
            hidden, visible = len(parameters.hidden_bias), len(parameters.visible_bias)
            raise ValueError(
                f"components_ must be {(hidden, visible)}, to match the intercepts; it is {self.components_.shape}."
            )
        return parameters

    def _handover_device(self) -> torch.device:
        return device_for_handover(self.device, self._parameters().weight.device, self._given_gpu_data)

    def _open_visible(self, X: Any) -> Source:
        self._place(near=device_of(X))
        source = open_source(X)
        check_features(self, X, source)
        return source

    def _over_visible(
        self, function: Callable[[Tensor], Tensor], X: Any, source: Source | None = None, **options: bool
    ) -> Tensor:
        """`source` is X, if that has been opened already. `options` are those of map_rows."""
        source = source or self._open_visible(X)
        weight = self._tensors["weight"]
        return map_rows(function, X, source, weight.device, weight.shape[1], self._unit_interval, **options)

    def _over_hidden(self, function: Callable[[Tensor], Tensor], X: Any) -> Any:
        weight, source = self._place(near=device_of(X)).weight, open_source(X)
        if source.width != weight.shape[1]:
            raise ValueError(f"X has {source.width} features, but the model has {weight.shape[1]} hidden units.")
        return like(X, map_rows(function, X, source, weight.device, len(weight), self._unit_interval))

    def _edited_tensors(self) -> dict[str, Tensor]:
        for tensor in self._tensors.values():
            edits.collect(tensor)
        return self._tensors

    def __getstate__(self) -> dict[str, Any]:
        """A pickle made on a GPU opens on any machine."""
        state = dict(super().__getstate__())
        if "_tensors" in state:
            state["_tensors"] = {name: tensor.cpu() for name, tensor in self._edited_tensors().items()}
            state["_pickled_for"] = self.device
        return state

    def _pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"facts": self._facts, "course": self._course and asdict(self._course)}, self._edited_tensors()

    def _unpack(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if "/" not in name}  # those are settings
        self._facts, self._course = state["facts"], state["course"] and Course(**state["course"])
