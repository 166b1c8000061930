"""The leaky-ReLU RBM, whose learning step is computed."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastrbm.estimators.base import LayerEstimator
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.rows import weighted_mean
from fastrbm.estimators.transforms import hidden_activations, visible_means
from fastrbm.inference.layer import Layer
from fastrbm.learners.relu_rbm import ReluRbmLearner, ReluRbmSettings
from fastrbm.runtime.arrays import like


@with_shared_text
class ReluRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LayerEstimator):
    """An RBM of leaky-ReLU units, trained by deterministic CD-1 with a step that needs no tuning.

    Args:
        n_components: Hidden units.
        rule: "stable"; "published", the paper's exact rule, which often diverges; or "constant".
        learning_rate: The step of the constant rule, and of no other.
        negative_slope, positive_slope: The activation's slopes. Only the published rule takes any two.
        visible_activation: "relu", "linear", or "auto": linear if the data have a negative value.
        {validation_fraction}
        {settings of every estimator}

    Attributes:
        {fitted attributes}

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 8))
        >>> fastrbm.ReluRBM(3, n_iter=5, random_state=0).fit_transform(X).shape
        (200, 3)
    """

    _kind = "ReluRBM"
    _settings_type = ReluRbmSettings
    _learner: ReluRbmLearner

    def __init__(
        self,
        n_components: int = 256,
        *,
        rule: str = "stable",
        learning_rate: float | None = None,
        negative_slope: float = 0.01,
        positive_slope: float = 1.0,
        visible_activation: str = "auto",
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
        self.learning_rate = learning_rate
        self.negative_slope = negative_slope
        self.positive_slope = positive_slope
        self.visible_activation = visible_activation
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    def transform(self, X: Any) -> Any:
        """The hidden units' activations.

        Args:
            X: (rows, features).

        Returns:
            (rows, n_components), in X's kind of array.

        Example:
            >>> fastrbm.ReluRBM(4, n_iter=2).fit(np.eye(8)).transform(np.eye(8)[:3]).shape
            (3, 4)
        """
        source = self._open_visible(X)
        return hidden_activations(self, X, source, self._learner.layer.up)

    def inverse_transform(self, X: Any) -> Any:
        """The visible units that these hidden activations stand for.

        Args:
            X: (rows, n_components).

        Returns:
            (rows, features), in X's kind of array.

        Example:
            >>> fastrbm.ReluRBM(4, n_iter=2).fit(np.eye(8)).inverse_transform(np.ones((3, 4))).shape
            (3, 8)
        """
        return like(X, visible_means(self, X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the mean squared reconstruction error, so that higher is better.

        Args:
            X: (rows, features).
            y: Ignored.
            sample_weight: (rows,).

        Example:
            >>> fastrbm.ReluRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0]).score([[3.0, 1.0]])
            -5.0
        """
        return -weighted_mean(self._over_visible(Layer.squared_errors, X), sample_weight)

    @property
    def visible_activation_(self) -> str:
        """What `visible_activation` came to: "relu" or "linear"."""
        check_is_fitted(self)
        return "linear" if self._learner.rule.linear_output else "relu"
