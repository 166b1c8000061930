"""One supervised leaky-ReLU layer with a computed step: Theorem 1 of the adaptive-step paper."""

from typing import Any

import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from fastrbm.data.checks import check_weights, open_column
from fastrbm.data.sources import Source, open_source
from fastrbm.estimators.base import LayerEstimator
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call, Opened
from fastrbm.inference.layer import Layer
from fastrbm.learners.relu_layer import ReluLayerLearner, ReluLayerSettings
from fastrbm.runtime.arrays import like
from fastrbm.runtime.devices import CPU


@with_shared_text
class ReluLayer(MultiOutputMixin, RegressorMixin, LayerEstimator):
    """The regressor `F(X W + b)`, trained with no learning rate. Its outputs are its hidden units.

    Args:
        n_components: The number of outputs. It is taken from y, and if given must agree.
        rule: "stable", or "published": the theorem exactly, which can diverge once a target is negative.
        negative_slope, positive_slope: F's slopes. Only the published rule takes any two.
        output_activation: "relu", "linear", or "auto": linear if the targets are plainly signed.
        {validation_fraction}
        {settings of every estimator}

    Attributes:
        {fitted attributes}

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> layer = fastrbm.ReluLayer(n_iter=20, random_state=0).fit(X, X @ [2, -1])
        >>> round(float(layer.predict([[2.0, 1.0]])[0]), 1)
        3.0
    """

    _kind = "ReluLayer"
    _settings_type = ReluLayerSettings
    _learner: ReluLayerLearner

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rule: str = "stable",
        negative_slope: float = 0.01,
        positive_slope: float = 1.0,
        output_activation: str = "auto",
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        validation_fraction: float | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        device: str = "auto",
        precision: str = "auto",
        distributed: bool = False,
    ) -> None:
        self.n_components = n_components
        self.rule = rule
        self.negative_slope = negative_slope
        self.positive_slope = positive_slope
        self.output_activation = output_activation
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    def predict(self, X: Any) -> Any:
        """The layer's outputs.

        Args:
            X: (rows, features).

        Returns:
            (rows, outputs), or (rows,) if y was a vector, in X's kind of array.

        Example:
            >>> fastrbm.ReluLayer(n_iter=2).fit(np.eye(8), np.arange(8)).predict(np.eye(8)[:3]).shape
            (3,)
        """
        outputs = self._over_visible(Layer.up, X)
        return like(X, outputs[:, 0] if self._learner.vector_targets else outputs)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as for every scikit-learn regressor.

        Args:
            X: (rows, features).
            y: (rows,) or (rows, outputs): the true targets.
            sample_weight: (rows,).

        Example:
            >>> fastrbm.ReluLayer.from_parameters([[2.0]], [0], [1]).score([[1.0], [2.0]], [3, 5])
            1.0
        """
        outputs = self._over_visible(Layer.up, X).cpu()
        targets = open_column(y, "y").gathered(CPU, torch.float64)
        return float(r2_score(targets, outputs, sample_weight=check_weights(sample_weight, len(outputs))))

    def _open(self, call: Call) -> Opened:
        sources = self._open_pair(call.X, call.y)
        validation = []
        if call.validation is not None:
            X, y = call.validation if isinstance(call.validation, tuple) else (call.validation, None)
            validation = self._open_pair(X, y)
        return Opened(sources, validation, hidden=sources[1].width)

    def _open_pair(self, X: Any, y: Any) -> list[Source]:
        inputs = open_source(X)
        y = inputs.labels if y is None else y
        if y is None:
            raise ValueError("ReluLayer requires y to be passed, but the target y is None.")
        targets = open_column(y, "y")
        if targets.rows != inputs.rows:
            raise ValueError(f"X has {inputs.rows} rows and y has {targets.rows}; these numbers are inconsistent.")
        if self.n_components not in (None, targets.width):
            raise ValueError(f"n_components={self.n_components}, but y has {targets.width} columns; leave it out.")
        return [inputs, targets]
