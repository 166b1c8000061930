"""Greedy layer-wise pretraining of a stack of RBMs."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from fastrbm import finetune, storage
from fastrbm.arrays import like
from fastrbm.bernoulli_rbm import BernoulliRBM
from fastrbm.data.feed import make_resident
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.devices import CPU, device_for_handover, home_of, require_memory, upload
from fastrbm.errors import is_auto
from fastrbm.model import check_features, check_same_columns, map_rows, transformer_output, weighted_mean
from fastrbm.rbm import RBM
from fastrbm.relu_rbm import ReluRBM
from fastrbm.training.loop import Checkpoints
from fastrbm.training.trainable import Path, checkpoints_for, meet, seed_from
from fastrbm_kernels.precision import full_precision

_INHERITED = ("batch_size", "n_iter", "precision")


def _torch_layer(layer: RBM, hidden: bool, device: torch.device) -> list[nn.Module]:
    weight, visible_bias, hidden_bias = layer._parameters()
    matrix, bias, slopes = (
        (weight.T, hidden_bias, layer._slopes(True)) if hidden else (weight, visible_bias, layer._slopes(False))
    )
    gain = 1.0 if slopes is None else slopes[0]
    if gain <= 0:
        raise ValueError("A layer whose positive_slope is not above 0 has no plain PyTorch form.")
    linear = nn.utils.skip_init(nn.Linear, matrix.shape[1], len(matrix), device=device, dtype=weight.dtype)
    linear.load_state_dict({"weight": gain * matrix, "bias": gain * bias})
    if slopes is None:
        return [linear, nn.Sigmoid()]
    return [linear] if slopes[0] == slopes[1] else [linear, nn.LeakyReLU(slopes[1] / gain)]


class DeepBeliefNetwork(ClassNamePrefixFeaturesOutMixin, TransformerMixin, storage.Saved, BaseEstimator):
    """RBMs trained one after another, each on the activations of those below.

    Args:
        n_components: For each layer, a width (a ReluRBM) or a configured ReluRBM or BernoulliRBM.

    The other settings are those of every estimator (docs/api.md). They go to each layer that has left its own at the
    default; `device`, `distributed` and `verbose` go to all.
    """

    _given_gpu_data = False

    def __init__(
        self,
        n_components: Sequence[int | RBM] | int = (256, 64),
        *,
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        device: str = "auto",
        precision: str = "auto",
        distributed: bool = False,
    ) -> None:
        self.n_components = n_components
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: Path | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Pretrains every layer. After an interruption the model is the layers trained so far."""
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(X, self._new_layers(), sample_weight, validation, checkpoints, "fit")

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One pass of each layer over X."""
        layers = self._going_on() if self.__sklearn_is_fitted__() else self._new_layers()
        return self._train(X, layers, sample_weight, None, None, "partial_fit")

    def resume(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: Path | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Finishes an interrupted fit from its place in the stack, bit for bit."""
        check_is_fitted(self)
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(X, self._going_on(), sample_weight, validation, checkpoints, "resume")

    def transform(self, X: Any) -> Any:
        """The top layer's activations."""
        return transformer_output(self, X, self._over(X, self._up))

    def inverse_transform(self, X: Any) -> Any:
        source, top = open_source(X), self.layers_[-1]
        if source.width != self._n_features_out:
            raise ValueError(f"X has {source.width} features, but the top layer has {self._n_features_out} units.")
        device = self._device(near=source.device)
        return like(X, map_rows(self._down, X, source, device, self._widest, top._unit_interval))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the mean squared error of reconstructing X through the whole stack."""
        errors = self._over(X, lambda rows: (self._down(self._up(rows)) - rows).double().square().mean(1))
        return -weighted_mean(errors, sample_weight)

    def sample(self, n_samples: int = 1, *, random_state: Any = None, **options: Any) -> np.ndarray:
        """For a stack of Bernoulli RBMs: the top one's samples, drawn down through the rest."""
        layers = [layer for layer in self.layers_ if isinstance(layer, BernoulliRBM)]
        if layers != self.layers_:
            raise ValueError("ReLU layers are deterministic; only a stack of BernoulliRBMs has samples.")
        *lower, top = layers
        states = upload(top.sample(n_samples, random_state=random_state, **options) > 0, self._device())
        for index, layer in reversed(list(enumerate(lower))):
            seed = layer._next_seed(None if random_state is None else (seed_from(random_state) + index + 1) % 2**63)
            states = layer._sampler(seed).visible_from(states)
        return states.cpu().float().numpy()

    def to_torch(self) -> nn.Sequential:
        """Plain PyTorch layers, with their own copy of the parameters, that compute `transform`."""
        return self._network(self._handover_device(self._given_gpu_data))

    def to_autoencoder(self) -> nn.Sequential:
        """The stack unrolled, with untied weights: `inverse_transform` of `transform`."""
        return self._network(self._handover_device(self._given_gpu_data), unrolled=True)

    def fine_tune_autoencoder(self, X: Any, **options: Any) -> nn.Sequential:
        """`to_autoencoder()` after backpropagation on the squared error. `options` are those of finetune.train."""
        source = self._checked(X)
        network = self._network(self._device(near=source.device), unrolled=True)
        return self._fine_tuned(network, source, None, options)

    def fine_tune_classifier(self, X: Any, y: Any = None, **options: Any) -> nn.Sequential:
        """`to_torch()` and a linear layer, after backpropagation. Output i is the logit of `classes_[i]`."""
        source = self._checked(X)
        classes, labels = finetune.encode_labels(source.labels if y is None else y, source.rows)
        device = self._device(near=source.device)
        network = self._network(device).append(finetune.zero_head(self._n_features_out, len(classes), device))
        network.classes_ = classes  # type: ignore[assignment]
        return self._fine_tuned(network, source, labels, options)

    @property
    def layers_(self) -> list[RBM]:
        check_is_fitted(self)
        return self._placed([layer for layer in self._layers if layer.__sklearn_is_fitted__()])

    @property
    def history_(self) -> dict[str, list[float]]:
        """The layers' epochs one after another. "layer" says whose each is."""
        histories: list[dict[str, Any]] = [
            {**layer.history_, "layer": [index] * layer.n_iter_} for index, layer in enumerate(self.layers_)
        ]
        names = [name for name in histories[0] if all(name in history or not history["layer"] for history in histories)]
        return {name: [value for history in histories for value in history.get(name, [])] for name in names}

    @property
    def n_iter_(self) -> int:
        """The most epochs that a layer has had."""
        return max(layer.n_iter_ for layer in self.layers_)

    @property
    def _n_features_out(self) -> int:
        return self.layers_[-1]._n_features_out

    @property
    def _widest(self) -> int:
        return max(max(layer._tensors["weight"].shape) for layer in self.layers_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_layers") and self._layers[0].__sklearn_is_fitted__()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags

    def _device(self, near: torch.device = CPU) -> torch.device:
        """Moves all layers to one device."""
        for layer in self.layers_:
            near = layer._place(near).weight.device
        return near

    def _handover_device(self, data_on_gpu: bool) -> torch.device:
        return device_for_handover(self.device, self._device(), data_on_gpu)

    def _network(self, device: torch.device, unrolled: bool = False) -> nn.Sequential:
        directions = [(layer, True) for layer in self.layers_]
        if unrolled:
            directions += [(layer, False) for layer in reversed(self.layers_)]
        return nn.Sequential(*(module for layer, up in directions for module in _torch_layer(layer, up, device)))

    def _fine_tuned(
        self, network: nn.Sequential, source: Source, labels: np.ndarray | None, options: dict[str, Any]
    ) -> nn.Sequential:
        finetune.train(network, source, labels, **{"random_state": self.random_state, **options})
        return network.to(self._handover_device(data_on_gpu=source.device.type == "cuda"))

    def _up(self, rows: Tensor) -> Tensor:
        for layer in self.layers_:
            rows = layer._up(rows)
        return rows

    def _down(self, rows: Tensor) -> Tensor:
        for layer in reversed(self.layers_):
            rows = layer._down(rows)
        return rows

    def _checked(self, X: Any) -> Source:
        check_is_fitted(self)
        source = open_source(X)
        check_features(self, X, source)
        return source

    def _over(self, X: Any, function: Any) -> Tensor:
        source = self._checked(X)
        device = self._device(near=source.device)
        return map_rows(function, X, source, device, self._widest, self.layers_[0]._unit_interval)

    def _placed(self, layers: list[RBM]) -> list[RBM]:
        for layer in layers:
            layer.device, layer.distributed, layer.verbose = (
                self.device,
                self.distributed,
                self.verbose,
            )
        return layers

    def _new_layers(self) -> list[RBM]:
        given: Any = self.n_components
        given = list(given) if isinstance(given, (Sequence, np.ndarray)) else [given]
        layers = [clone(item) if isinstance(item, RBM) else ReluRBM(item) for item in given]
        if not layers:
            raise ValueError("n_components is empty; give a width or an estimator for each layer.")
        seeds = np.random.default_rng(seed_from(self.random_state))
        for below, layer in zip([None, *layers], layers, strict=False):
            inherited = [name for name in _INHERITED if is_auto(getattr(layer, name))]
            seed = seed_from(seeds)
            layer.set_params(**{name: getattr(self, name) for name in inherited})
            layer.random_state = seed if layer.random_state is None else seed_from(layer.random_state)
            # Leaky activations are signed, even if those of a stream's first chunk happen not to be.
            leaky = isinstance(below, ReluRBM) and below.negative_slope > 0
            if leaky and isinstance(layer, ReluRBM) and layer.rule != "published" and is_auto(layer.visible_activation):
                layer.visible_activation = "linear"
            layer._check_settings()
            if layer._unit_interval and below is not None and not below._unit_interval:
                raise ValueError(
                    "A BernoulliRBM cannot follow a ReluRBM, whose activations leave [0, 1]; put it first."
                )
        return self._placed(layers)

    def _going_on(self) -> list[RBM]:
        """The present layers, under the stack's present settings."""
        wanted = self._new_layers()
        if [(type(new), new.n_components) for new in wanted] != [(type(old), old.n_components) for old in self._layers]:
            raise ValueError("n_components no longer describes the fitted layers; call fit.")
        for old, new in zip(self._layers, wanted, strict=True):
            old.set_params(**{name: getattr(new, name) for name in _INHERITED})
        return self._placed(self._layers)

    def _train(
        self, X: Any, layers: list[RBM], weights: Any, validation: Any, checkpoints: Checkpoints | None, method: str
    ) -> Self:
        fresh = not layers[0].__sklearn_is_fitted__()
        near = [device_of(X), *([] if fresh else layers[0]._devices())]
        device, ranks = meet(self.device, self.distributed, near)
        with ranks.together():
            source, held = open_source(X), None if validation is None else open_source(validation, "validation")
            check_features(BaseEstimator() if fresh else self, X, source, reset=fresh)
            check_same_columns(X, validation)
            widths = [source.width, *(layer.n_components for layer in layers)]
            needs = 7 * 4 * sum(a * b for a, b in zip(widths, widths[1:], strict=False))
            require_memory(device, {f"n_components ({widths[1:]})": needs})

        def adopt() -> None:
            """Only once the first layer has trained, so that a fit that is refused or fails leaves the old model."""
            if fresh and layers[0].__sklearn_is_fitted__():
                if getattr(self, "_layers", layers) is not layers:
                    self.__dict__.pop("preprocessing", None)  # it described the earlier data
                self._layers = layers
                self._given_gpu_data = home_of(X).type == "cuda"
                check_features(self, X, first_source, reset=True)

        def write() -> None:
            adopt()
            assert checkpoints is not None
            checkpoints.write()

        first_source, own = source, checkpoints and Checkpoints(write, checkpoints.seconds)
        try:
            for below, layer in zip([None, *layers], layers, strict=False):
                if below is not None:
                    source, held = self._above(below, source, device), held and self._above(below, held, device)
                source = make_resident(source, device, needs, computed=below is not None)
                if method == "partial_fit":
                    layer.partial_fit(source, None, weights)
                else:
                    (layer._resume if layer.__sklearn_is_fitted__() else layer._fit)(source, None, weights, held, own)
        finally:
            adopt()
        return self

    @staticmethod
    def _above(layer: RBM, source: Source, device: torch.device) -> Source:
        def activations(rows: Tensor) -> Tensor:
            with full_precision():
                return layer._up(rows)

        return source.mapped(activations, layer.n_components, device)

    def _pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        return {
            "layers": [storage.describe(layer, tensors, f"layer{i}/") for i, layer in enumerate(self._layers)]
        }, tensors

    def _unpack(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._layers = [
            storage.rebuild(layer, tensors, self.device, f"layer{i}/") for i, layer in enumerate(state["layers"])
        ]
