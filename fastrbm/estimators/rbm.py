"""What the two RBMs share as scikit-learn transformers."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastrbm.data.sources import device_of, open_source
from fastrbm.estimators.base import LayerEstimator
from fastrbm.estimators.rows import map_rows, transformer_output
from fastrbm.inference.sparse import sparse_hidden_sums
from fastrbm.runtime.arrays import like


class RbmEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LayerEstimator):
    def transform(self, X: Any) -> Any:
        """The hidden units' activations, which for a Bernoulli RBM are their probabilities.

        Args:
            X: (rows, features).

        Returns:
            (rows, n_components), in X's kind of array.

        Example:
            >>> fastrbm.ReluRBM(4, n_iter=2).fit(np.eye(8)).transform(np.eye(8)[:3]).shape
            (3, 4)
        """
        source = self._open_visible(X)
        layer = self._learner.layer
        if sums := sparse_hidden_sums(source, layer.parameters, self._settings_type.unit_interval):
            values = map_rows(layer.hidden_units.mean, X, sums, device=sums.device, widest=1, unit_interval=False)
        else:
            values = self._map_rows(layer.up, X, source)
        return transformer_output(self, X, values)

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
        layer = self._placed(near=device_of(X)).layer
        source = open_source(X)
        if source.width != self._n_features_out:
            raise ValueError(f"X has {source.width} features, but the model has {self._n_features_out} hidden units.")
        return like(X, self._map_rows(layer.down, X, source))
