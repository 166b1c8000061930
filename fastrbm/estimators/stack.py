"""Greedy layer-wise pretraining of a stack of RBMs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from fastrbm.data.feed import make_resident
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.errors import is_auto
from fastrbm.estimators import finetune
from fastrbm.estimators.bernoulli_rbm import BernoulliRBM
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call, checkpoints_for
from fastrbm.estimators.networks import network_of, with_linear_code
from fastrbm.estimators.relu_rbm import ReluRBM
from fastrbm.estimators.rows import (
    check_features,
    check_same_columns,
    map_rows,
    record_features,
    transformer_output,
    weighted_mean,
)
from fastrbm.estimators.saving import saved_settings
from fastrbm.inference.layer import Layer, down_through, errors_through, up_through
from fastrbm.inference.sampling import Sampler
from fastrbm.runtime.arrays import like
from fastrbm.runtime.devices import CPU, device_for_handover, home_of, require_memory, upload
from fastrbm.runtime.ranks import device_and_ranks
from fastrbm.runtime.seeds import seed_from
from fastrbm.storage import container
from fastrbm.storage.container import FilePath
from fastrbm.storage.saved import SavedModel
from fastrbm.training.loop import Checkpoints
from fastrbm_kernels.precision import full_precision

RbmEstimator = ReluRBM | BernoulliRBM
_ROWS_FOR_A_LINE = 4096
_INHERITED = ("batch_size", "n_iter", "precision")


def _activations(below: RbmEstimator, source: Source, device: torch.device) -> Source:
    return source.mapped(full_precision()(below._learner.layer.up), below.n_components, device)


@with_shared_text
class DeepBeliefNetwork(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """RBMs trained one after another, each on the activations of those below.

    A layer takes the stack's `batch_size`, `n_iter` and `precision` where its own are "auto", and always its
    `device`, `distributed` and `verbose`.

    Args:
        n_components: For each layer, a width (a ReluRBM) or a configured ReluRBM or BernoulliRBM. A BernoulliRBM
            cannot follow a ReluRBM.
        {settings of every estimator}

    Attributes:
        layers_: The fitted RBMs, from the bottom up.
        history_, n_iter_: How training went.

    Example:
        >>> X = np.random.default_rng(0).random((200, 16))
        >>> fastrbm.DeepBeliefNetwork([8, 3], n_iter=2).fit_transform(X).shape
        (200, 3)
    """

    _kind = "DeepBeliefNetwork"
    preprocessing: dict[str, Any] | None = None  # as for a single layer
    _layers: list[RbmEstimator]  # fitted or not
    _given_gpu_data = False

    def __init__(
        self,
        n_components: Sequence[int | RbmEstimator] | int = (256, 64),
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

    @with_shared_text
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: FilePath | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Pretrains every layer, and returns the stack. After an interruption it is the layers trained so far.

        Args:
            {training data}
            {validation and checkpoints}

        Example:
            >>> len(fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).layers_)
            2
        """
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(self._new_layers(), Call("fit", X, y, sample_weight, validation, checkpoints))

    @with_shared_text
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Makes one pass of each layer over a chunk, and returns the stack.

        Args:
            {training data}

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2]).partial_fit(np.eye(8)).partial_fit(np.eye(8)).n_iter_
            2
        """
        layers = self._present_layers() if self.__sklearn_is_fitted__() else self._new_layers()
        return self._train(layers, Call("partial_fit", X, y, sample_weight))

    @with_shared_text
    def resume(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        checkpoint: FilePath | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> Self:
        """Finishes an interrupted fit from its place in the stack, bit for bit, given the same data.

        Args:
            {training data}
            {validation and checkpoints}

        Example:
            >>> _ = fastrbm.DeepBeliefNetwork([4, 2], n_iter=3).fit(np.eye(8), checkpoint="run.safetensors")
            >>> fastrbm.load("run.safetensors").resume(np.eye(8)).n_iter_
            3
        """
        check_is_fitted(self)
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(self._present_layers(), Call("resume", X, y, sample_weight, validation, checkpoints))

    def transform(self, X: Any) -> Any:
        """The top layer's activations.

        Args:
            X: (rows, features).

        Returns:
            (rows, the top layer's width), in X's kind of array.

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).transform(np.eye(8)).shape
            (8, 2)
        """
        return transformer_output(self, X, self._map_rows(up_through, X, self._open_visible(X)))

    def inverse_transform(self, X: Any) -> Any:
        """The visible units that these activations of the top layer stand for.

        Args:
            X: (rows, the top layer's width).

        Returns:
            (rows, features), in X's kind of array.

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).inverse_transform([[0.5, 1]]).shape
            (1, 8)
        """
        source = open_source(X)
        if source.width != self._n_features_out:
            raise ValueError(f"X has {source.width} features, but the top layer has {self._n_features_out} units.")
        return like(X, self._map_rows(down_through, X, source, first_layer=-1))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the mean squared error of reconstructing X through the whole stack.

        Args:
            X: (rows, features).
            y: Ignored.
            sample_weight: (rows,).

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).score(np.eye(8)) < 0
            True
        """
        return -weighted_mean(self._map_rows(errors_through, X, self._open_visible(X)), sample_weight)

    def sample(self, n_samples: int = 1, *, random_state: Any = None, **options: Any) -> np.ndarray:
        """For a stack of Bernoulli RBMs: the top one's samples, drawn down through the rest.

        Args:
            n_samples: How many.
            random_state: A seed. Without one, each call draws afresh.
            options: `n_steps` and `n_temperatures`, as for `BernoulliRBM.sample`.

        Returns:
            (n_samples, features): a float32 NumPy array of 0 and 1.

        Example:
            >>> layers = [fastrbm.BernoulliRBM(4), fastrbm.BernoulliRBM(2)]
            >>> fastrbm.DeepBeliefNetwork(layers, n_iter=2).fit(np.eye(8)).sample(5).shape
            (5, 8)
        """
        layers = [layer for layer in self.layers_ if isinstance(layer, BernoulliRBM)]
        if layers != self.layers_:
            raise ValueError("ReLU layers are deterministic; only a stack of BernoulliRBMs has samples.")
        *lower, top = layers
        states = upload(top.sample(n_samples, random_state=random_state, **options) > 0, self._device())
        for index, layer in reversed(list(enumerate(lower))):
            seed = layer._next_seed(None if random_state is None else (seed_from(random_state) + index + 1) % 2**63)
            states = Sampler(layer._model(), seed).visible_from(states)
        return states.cpu().float().numpy()

    def to_torch(self) -> nn.Sequential:
        """Plain PyTorch layers, with their own copy of the parameters, that compute `transform`.

        They are on a GPU if `device` names one or the stack was fitted to data on one, and else on the default device.

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).to_torch()(torch.eye(8)).shape
            torch.Size([8, 2])
        """
        return network_of(self._passes(), self._handover_device(self._given_gpu_data))

    def to_autoencoder(self) -> nn.Sequential:
        """`to_torch()` unrolled, with untied weights. It computes `inverse_transform` of `transform`.

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).to_autoencoder()(torch.eye(8)).shape
            torch.Size([8, 8])
        """
        return network_of(self._passes(), self._handover_device(self._given_gpu_data), unrolled=True)

    @with_shared_text
    def fine_tune_autoencoder(self, X: Any, *, linear_code: bool = False, **options: Any) -> nn.Sequential:
        """`to_autoencoder()` after backpropagation on the squared error. The stack stays as it is.

        Args:
            X: (rows, features).
            linear_code: Whether a top Bernoulli layer loses its sigmoid, so that the code is real numbers.
            {fine-tuning options}

        Example:
            >>> stack = fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8))
            >>> len(stack.fine_tune_autoencoder(np.eye(8), n_iter=3).history_["loss"])
            3
        """
        source = self._open_visible(X)
        device = self._device(near=source.device)
        network = network_of(self._passes(), device, unrolled=True)
        if linear_code:
            rows = np.unique(np.linspace(0, source.rows - 1, _ROWS_FOR_A_LINE).astype(np.int64))
            network = with_linear_code(network, source.read(rows).to(device, torch.float32))
        return self._fine_tuned(network, source, None, options)

    @with_shared_text
    def fine_tune_classifier(self, X: Any, y: Any = None, **options: Any) -> nn.Sequential:
        """`to_torch()` and a linear layer, after backpropagation. Output i is the logit of its `classes_[i]`.

        Args:
            X: (rows, features).
            y: (rows,): labels of any type. A Dataset of pairs supplies its own.
            {fine-tuning options}

        Example:
            >>> stack = fastrbm.DeepBeliefNetwork([4], n_iter=2).fit(np.eye(4))
            >>> stack.fine_tune_classifier(np.eye(4), ["b", "a", "b", "a"]).classes_.tolist()
            ['a', 'b']
        """
        source = self._open_visible(X)
        classes, labels = finetune.encode_labels(source.labels if y is None else y, source.rows)
        device = self._device(near=source.device)
        network = network_of(self._passes(), device)
        network.append(finetune.zero_head(self._n_features_out, len(classes), device))
        network.classes_ = classes  # type: ignore[assignment]
        return self._fine_tuned(network, source, labels, options)

    def save(self, path: FilePath) -> None:
        """Writes the stack, with all that resuming needs, for `fastrbm.load`. A failed write leaves the old file.

        Args:
            path: The safetensors file to write.

        Example:
            >>> fastrbm.DeepBeliefNetwork([4, 2], n_iter=2).fit(np.eye(8)).save("stack.safetensors")
        """
        check_is_fitted(self)
        container.write(self._saved(), path)

    @property
    def layers_(self) -> list[RbmEstimator]:
        """The fitted RBMs, from the bottom up."""
        check_is_fitted(self)
        return [layer for layer in self._under_own_settings(self._layers) if layer.__sklearn_is_fitted__()]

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_layers") and self._layers[0].__sklearn_is_fitted__()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _device(self, near: torch.device = CPU) -> torch.device:
        """Moves all layers to one device, once they are known to fit together."""
        for below, above in pairwise(self.layers_):
            if below._n_features_out != above.n_features_in_:
                raise ValueError(f"A layer of {below._n_features_out} units feeds {above.n_features_in_} inputs.")
        for layer in self.layers_:
            near = layer._placed(near).parameters.weight.device
        return near

    def _handover_device(self, data_on_gpu: bool) -> torch.device:
        return device_for_handover(self.device, self._device(), data_on_gpu)

    def _passes(self) -> list[Layer]:
        return [layer._placed().layer for layer in self.layers_]

    def _open_visible(self, X: Any) -> Source:
        check_is_fitted(self)
        source = open_source(X)
        check_features(self, X, source)
        return source

    def _map_rows(
        self, function: Callable[[list[Layer], Tensor], Tensor], X: Any, source: Source, first_layer: int = 0
    ) -> Tensor:
        device = self._device(near=source.device)
        passes = self._passes()
        widest = max(max(layer.parameters.weight.shape) for layer in passes)
        unit_interval = passes[first_layer].visible_units.in_unit_interval
        return map_rows(partial(function, passes), X, source, device=device, widest=widest, unit_interval=unit_interval)

    def _fine_tuned(
        self, network: nn.Sequential, source: Source, labels: np.ndarray | None, options: dict[str, Any]
    ) -> nn.Sequential:
        finetune.train(network, source, labels, **{"random_state": self.random_state, **options})
        return network.to(self._handover_device(data_on_gpu=source.device.type == "cuda"))

    def _under_own_settings(self, layers: list[RbmEstimator]) -> list[RbmEstimator]:
        for layer in layers:
            layer.device = self.device
            layer.distributed = self.distributed
            layer.verbose = self.verbose
        return layers

    def _new_layers(self) -> list[RbmEstimator]:
        given: Any = self.n_components
        given = list(given) if isinstance(given, (Sequence, np.ndarray)) else [given]
        layers = [clone(item) if isinstance(item, RbmEstimator) else ReluRBM(item) for item in given]
        if not layers:
            raise ValueError("n_components is empty; give a width or an estimator for each layer.")
        seeds = np.random.default_rng(seed_from(self.random_state))
        for below, layer in pairwise([None, *layers]):
            assert layer is not None
            layer.set_params(**{name: getattr(self, name) for name in _INHERITED if is_auto(getattr(layer, name))})
            seed = seed_from(seeds)
            layer.random_state = seed if layer.random_state is None else seed_from(layer.random_state)
            # Leaky activations are signed, even if those of a stream's first chunk happen not to be.
            leaky = isinstance(below, ReluRBM) and below.negative_slope > 0
            if leaky and isinstance(layer, ReluRBM) and layer.rule != "published" and is_auto(layer.visible_activation):
                layer.visible_activation = "linear"
            if layer._settings().unit_interval and isinstance(below, ReluRBM):
                raise ValueError(
                    "A BernoulliRBM cannot follow a ReluRBM, whose activations leave [0, 1]; put it first."
                )
        return self._under_own_settings(layers)

    def _present_layers(self) -> list[RbmEstimator]:
        """Under the stack's present settings."""
        wanted = self._new_layers()
        if [(type(new), new.n_components) for new in wanted] != [(type(old), old.n_components) for old in self._layers]:
            raise ValueError("n_components no longer describes the fitted layers; call fit.")
        for old, new in zip(self._layers, wanted, strict=True):
            old.set_params(**{name: getattr(new, name) for name in _INHERITED})
        return self._under_own_settings(self._layers)

    def _train(self, layers: list[RbmEstimator], call: Call) -> Self:
        fresh = not layers[0].__sklearn_is_fitted__()
        near = [device_of(call.X), *([] if fresh else layers[0]._devices())]
        device, ranks = device_and_ranks(self.device, self.distributed, near)
        with ranks.together():
            inputs = open_source(call.X)
            held = None if call.validation is None else open_source(call.validation, "validation")
            check_features(None if fresh else self, call.X, inputs)
            check_same_columns(call.X, call.validation)
            widths = [inputs.width, *(layer.n_components for layer in layers)]
            needs = 7 * 4 * sum(visible * hidden for visible, hidden in pairwise(widths))
            require_memory(device, {f"n_components ({widths[1:]})": needs})

        def adopt() -> None:
            """Only once the first layer has trained, so that a fit that is refused or fails leaves the old model."""
            if fresh and layers[0].__sklearn_is_fitted__():
                if getattr(self, "_layers", layers) is not layers:
                    self.__dict__.pop("preprocessing", None)  # it described the earlier data
                self._layers = layers
                self._given_gpu_data = home_of(call.X).type == "cuda"
                record_features(self, call.X, inputs)

        def write() -> None:
            assert call.checkpoints is not None
            adopt()
            call.checkpoints.write()

        checkpoints = call.checkpoints and Checkpoints(write, call.checkpoints.seconds)
        source = inputs
        try:
            for index, layer in enumerate(layers):
                if index:
                    source = _activations(layers[index - 1], source, device)
                    held = held and _activations(layers[index - 1], held, device)
                source = make_resident(source, device, reserved=needs, computed=index > 0)
                method = call.method
                if method == "resume" and not layer.__sklearn_is_fitted__():
                    method = "fit"
                layer._train(Call(method, source, None, call.sample_weight, held, checkpoints, needs_whole_rows=True))
        finally:
            adopt()
        return self

    def _saved(self) -> SavedModel:
        model = saved_settings(self, self._kind)
        if self.__sklearn_is_fitted__():
            model.layers = [layer._saved() for layer in self._under_own_settings(self._layers)]
        return model
