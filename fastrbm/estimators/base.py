"""What the one-layer estimators share. Each has a learner, and hands it to the training loop."""

import warnings
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data.checks import same_data
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import TrainingWarning, is_auto
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call, Opened, checked, checkpoints_for
from fastrbm.estimators.parameters import checked_matrix, checked_vector, exposed
from fastrbm.estimators.rows import check_features, check_same_columns, map_rows, record_features
from fastrbm.estimators.saving import saved_settings
from fastrbm.estimators.undo import Undo
from fastrbm.inference.layer import Layer
from fastrbm.learners.learner import Learner, Run, Settings, same_shapes
from fastrbm.runtime import edits
from fastrbm.runtime.devices import CPU, device_for_handover, home_of, resolve_device
from fastrbm.runtime.ranks import device_and_ranks
from fastrbm.runtime.trees import map_tensors, tensors_in
from fastrbm.storage import container
from fastrbm.storage.container import FilePath
from fastrbm.storage.saved import SavedModel
from fastrbm.training.diagnostics import worth_a_warning
from fastrbm.training.loop import Loop
from fastrbm.training.progress import Progress, planned
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.state import Parameters

# Another machine's arithmetic may make a checkpoint's parameters seem changed by this share.
_ROUNDING = 1e-5


class LayerEstimator(BaseEstimator):
    _kind: ClassVar[str]  # its name in a model file
    _settings_type: ClassVar[type[Settings]]

    n_components: Any
    n_iter: int | str
    random_state: Any
    verbose: int
    device: str
    distributed: bool

    # How the command line turned a file's columns into this model's input: files.Preprocessing, as a dict.
    preprocessing: dict[str, Any] | None = None
    _learner: Learner
    _progress: Progress | None = None  # None for a model that was given its parameters
    _given_gpu_data = False
    _pickled_for: str | None = None  # the `device` of the model that this one is a pickle of

    components_ = exposed("weight", "(hidden, features): the weights, as a NumPy array that can be edited or replaced.")
    intercept_hidden_ = exposed("hidden_bias", "(hidden,): the hidden biases, which can be edited or replaced.")
    intercept_visible_ = exposed("visible_bias", "(features,): the visible biases, which can be edited or replaced.")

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
        """Trains from the start, and returns the estimator.

        Args:
            {training data}
            {validation and checkpoints}

        Example:
            >>> fastrbm.ReluRBM(4, n_iter=3).fit(np.eye(8)).n_iter_
            3
        """
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(Call("fit", X, y, sample_weight, validation, checkpoints))

    @with_shared_text
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Makes one shuffled pass over a chunk, going on from where the model stands. Returns the estimator.

        Args:
            {training data}

        Example:
            >>> fastrbm.ReluRBM(4).partial_fit(np.eye(8)[:5]).partial_fit(np.eye(8)[5:]).n_iter_
            2
        """
        return self._train(Call("partial_fit", X, y, sample_weight))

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
        """Finishes an interrupted fit, given the same data. The result is that of an unbroken run, bit for bit.

        Args:
            {training data}
            {validation and checkpoints}

        Example:
            >>> _ = fastrbm.ReluRBM(4, n_iter=3).fit(np.eye(8), checkpoint="run.safetensors")
            >>> fastrbm.load("run.safetensors").resume(np.eye(8)).n_iter_
            3
        """
        checkpoints = checkpoints_for(self.save, checkpoint, checkpoint_seconds)
        return self._train(Call("resume", X, y, sample_weight, validation, checkpoints))

    @classmethod
    def from_parameters(cls, weight: Any, visible_bias: Any, hidden_bias: Any, **params: Any) -> Self:
        """A fitted model from a copy of these parameters.

        Args:
            weight: (features, hidden), which is the transpose of `components_`.
            visible_bias: (features,).
            hidden_bias: (hidden,).
            params: The estimator's other settings.

        Example:
            >>> fastrbm.BernoulliRBM.from_parameters(np.zeros((3, 2)), [0, 0, 0], [0, 0]).transform([[1, 0, 1]])
            array([[0.5, 0.5]], dtype=float32)
        """
        matrix = checked_matrix(weight, "weight")
        visible, hidden = matrix.shape
        model = cls(**{"n_components": hidden, **params})
        if model.n_components != hidden:
            raise ValueError(f"n_components={model.n_components}, but weight has {hidden} columns.")
        biases = (
            checked_vector(visible_bias, "visible_bias", visible),
            checked_vector(hidden_bias, "hidden_bias", hidden),
        )
        model._learner = model._settings().learner_with(Parameters(matrix, *biases))
        model.n_features_in_ = visible
        model._given_gpu_data = home_of(weight).type == "cuda"
        model._placed(near=home_of(weight))
        return model

    def save(self, path: FilePath) -> None:
        """Writes the model, with all that resuming needs, for `fastrbm.load`. A failed write leaves the old file.

        Args:
            path: The safetensors file to write.

        Example:
            >>> fastrbm.ReluRBM(4, n_iter=2).fit(np.eye(8)).save("model.safetensors")
        """
        check_is_fitted(self)
        container.write(self._saved(), path)

    @property
    def history_(self) -> dict[str, list[float]]:
        """One value an epoch for "error", "step_size" and any scores. A score that was not measured repeats."""
        check_is_fitted(self)
        return {name: list(values) for name, values in self._progress.history.items()} if self._progress else {}

    @property
    def n_iter_(self) -> int:
        """The epochs trained so far. Each call of `partial_fit` is one."""
        check_is_fitted(self)
        return self._progress.epoch if self._progress else 0

    @property
    def diagnostics_(self) -> dict[str, Any]:
        """The "constant_features", and the "idle_units" (dead or saturated), as of the last finished fit.

        A model with chains adds its "jump_acceptance", the "collapses" that training went back from, and the "l2"
        that it chose.
        """
        check_is_fitted(self)
        return self._progress.diagnostics if self._progress else {}

    @property
    def route_(self) -> str | None:
        """The implementation that ran the latest training steps. None if the model does not know of any."""
        check_is_fitted(self)
        return self._learner.route

    def _train(self, call: Call) -> Self:
        if call.method == "resume":
            self._check_resumable()
        fresh = call.method == "fit" or not self.__sklearn_is_fitted__()
        settings = self._settings()
        with full_precision():
            data = self._training_set(call, settings, fresh)
            with Undo(self) as undo:
                progress = self._start(call, settings, data) if fresh else self._go_on(call, settings, data)
                if not progress.finished:
                    # Choosing a route can take seconds, so it comes before the loop holds Ctrl-C back.
                    stepper = self._learner.stepper(settings, Run(data, progress, resuming=call.method == "resume"))
                    label = f"{type(self).__name__} {data.visible}x{data.hidden}" if self.verbose else None
                    Loop(self._learner, stepper, data, progress, call.checkpoints, undo.commit, label).run()
            if call.method != "partial_fit":
                for finding in worth_a_warning(self._learner, data, progress):
                    warnings.warn(finding, TrainingWarning, stacklevel=3)
        return self

    def _settings(self) -> Any:
        """Raises ValueError for an impossible one."""
        return self._settings_type(**{field.name: getattr(self, field.name) for field in fields(self._settings_type)})

    def _open(self, call: Call) -> Opened:
        sources = [open_source(call.X)]
        validation = [] if call.validation is None else [open_source(call.validation, "validation")]
        return Opened(sources, validation, hidden=int(self.n_components))

    def _check_resumable(self) -> None:
        check_is_fitted(self)
        if self._progress is None or self._progress.open_ended:
            raise ValueError("This model has no interrupted fit to resume; use fit or partial_fit.")
        if not is_auto(self.n_iter) and self.n_iter != self._progress.epochs:
            raise ValueError(
                f"The fit was planned for {self._progress.epochs} epochs; resume cannot change n_iter. Use partial_fit."
            )

    def _training_set(self, call: Call, settings: Settings, fresh: bool) -> TrainingSet:
        """Every check of the data, with no change to the model."""
        near = [device_of(call.X), *([] if fresh else self._devices())]
        device, ranks = device_and_ranks(self.device, self.distributed, near)
        with ranks.together():
            opened = self._open(call)
            if opened.schema is None:  # which would have matched the columns itself
                check_features(None if fresh else self, call.X, opened.sources[0])
                check_same_columns(
                    call.X, call.validation[0] if isinstance(call.validation, tuple) else call.validation
                )
            if not fresh and opened.hidden != self._placed(near=device).parameters.weight.shape[1]:
                raise ValueError(
                    f"The model's hidden units are not n_components={opened.hidden}; set it to match, or call fit."
                )
            # A stream is never resumed, so only ranks need to tell its chunks apart.
            identify = call.method != "partial_fit" or ranks.size > 1
            own = checked(opened, call, settings, device, identify)
        return TrainingSet.joined(own, device, ranks)

    def _start(self, call: Call, settings: Settings, data: TrainingSet) -> Progress:
        if data.has_missing and call.method == "fit" and not (known := data.summaries[0].rows > 0).all():
            raise ValueError(f"Every cell of column {data.column_of(int(known.int().argmin()))!r} is missing; drop it.")
        progress = planned(settings, data, self.random_state, stream=call.method == "partial_fit")
        if self.__sklearn_is_fitted__():
            self.__dict__.pop("preprocessing", None)  # it described the earlier data
        self._learner = settings.new_learner(Run(data, progress))
        self._progress = progress
        self._given_gpu_data = home_of(call.X).type == "cuda"
        record_features(self, call.X, data.sources[0])
        if call.method == "partial_fit":
            progress.add_open_ended_epoch(progress.batch_size)
        return progress

    def _go_on(self, call: Call, settings: Settings, data: TrainingSet) -> Progress:
        progress = self._progress = self._progress or planned(settings, data, self.random_state, stream=True)
        if call.method == "partial_fit":
            self._learner.continue_with(settings, Run(data, progress))
            progress.add_open_ended_epoch(settings.batch_size_for(data.rows, stream=True))
        elif not same_data(data.fingerprint, progress.fingerprint):
            raise ValueError(
                "These are not the data that the interrupted fit had. Pass the same rows in the same order, with the "
                "same weights, validation rows and shards; or use partial_fit to go on with new data."
            )
        elif not progress.finished and self._learner.was_edited(_ROUNDING):
            self._learner.continue_with(settings, Run(data, progress))
        return progress

    def _assign(self, field: str, tensor: Tensor) -> None:
        """A model that is not fitted becomes so once it has been given all three parameters."""
        if self.__sklearn_is_fitted__():
            parameters = self._learner.parameters._replace(**{field: tensor})
            if not same_shapes(parameters, self._learner.parameters):
                self._progress = None
            self._learner = self._learner.assign(parameters)
        else:
            self._given_parameters: dict[str, Tensor] = {**getattr(self, "_given_parameters", {}), field: tensor}
            if len(self._given_parameters) < len(Parameters._fields):
                return
            self._learner = self._settings().learner_with(Parameters(**self.__dict__.pop("_given_parameters")))
        self.n_features_in_ = len(self._learner.parameters.weight)

    def _devices(self) -> list[torch.device]:
        return [tensor.device for tensor in self._learner.parameters]

    def _placed(self, near: torch.device = CPU) -> Any:
        """The learner, on the model's device. "auto" follows data that are on a GPU, and else stays on its own."""
        check_is_fitted(self)
        # A pickle can be used on a machine that lacks its GPU, though not trained there under that setting.
        device = resolve_device(self.device, [near, *self._devices()], required=self.device != self._pickled_for)
        edits.collect(self._learner.parameters)
        best = self._progress and self._progress.best
        if any(edits.must_move(tensor, device) for tensor in tensors_in([self._learner, best])):
            state = (self._learner, self._progress)
            self._learner, self._progress = map_tensors(lambda tensor: edits.moved(tensor, device), state)
        weight, visible_bias, hidden_bias = self._learner.parameters
        if weight.shape != (len(visible_bias), len(hidden_bias)):
            wanted = (len(hidden_bias), len(visible_bias))
            raise ValueError(f"components_ must be {wanted}, to match the intercepts; it is {self.components_.shape}.")
        return self._learner

    def _handover_device(self) -> torch.device:
        return device_for_handover(self.device, self._placed().parameters.weight.device, self._given_gpu_data)

    def _open_visible(self, X: Any) -> Source:
        """Also moves the learner to its device."""
        self._placed(near=device_of(X))
        source = open_source(X)
        check_features(self, X, source)
        return source

    def _map_rows(self, function: Callable[[Tensor], Tensor], X: Any, source: Source, **options: bool) -> Tensor:
        """See rows.map_rows."""
        weight = self._learner.parameters.weight
        unit_interval = self._settings_type.unit_interval
        return map_rows(
            function, X, source, device=weight.device, widest=max(weight.shape), unit_interval=unit_interval, **options
        )

    def _over_visible(self, function: Callable[[Layer, Tensor], Tensor], X: Any) -> Tensor:
        source = self._open_visible(X)
        return self._map_rows(partial(function, self._learner.layer), X, source)

    def _saved(self) -> SavedModel:
        model = saved_settings(self, self._kind)
        if self.__sklearn_is_fitted__():
            edits.collect(self._learner.parameters)
            model.learner = self._learner
            model.progress = self._progress
        return model

    @property
    def _n_features_out(self) -> int:
        check_is_fitted(self)
        return self._learner.parameters.weight.shape[1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learner")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._settings_type.takes_missing
        tags.input_tags.positive_only = self._settings_type.unit_interval
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A pickle made on a GPU opens on any machine."""
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            edits.collect(self._learner.parameters)
            state["_learner"], state["_progress"] = map_tensors(Tensor.cpu, (self._learner, self._progress))
            state["_pickled_for"] = self.device
        return state
