"""The RBM of binary units."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.stochastic import StochasticRBM
from fastrbm.estimators.transforms import visible_means
from fastrbm.inference.imputation import by_completeness
from fastrbm.learners.pcd import PcdSettings
from fastrbm.runtime.arrays import like


@with_shared_text
class BernoulliRBM(StochasticRBM):
    """An RBM of binary units. Inputs in [0, 1] are read as probabilities, and NaN as missing.

    Args:
        {settings of persistent chains}
        {settings of every estimator}

    Attributes:
        {fitted attributes}
        h_samples_: (n_chains, hidden): the persistent chains.

    Example:
        >>> X = np.tile([[1, 1, 0, 0], [0, 0, 1, 1]], (50, 1))
        >>> rbm = fastrbm.BernoulliRBM(4, n_iter=300, random_state=0).fit(X)
        >>> rbm.impute([[1, np.nan, np.nan, np.nan]], random_state=0).round()
        array([[1., 1., 0., 0.]])
    """

    _kind = "BernoulliRBM"
    _settings_type = PcdSettings

    def inverse_transform(self, X: Any) -> Any:
        """The visible units' probabilities, given these hidden ones.

        Args:
            X: (rows, n_components).

        Returns:
            (rows, features), in X's kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)).inverse_transform(np.ones((3, 4))).shape
            (3, 8)
        """
        return like(X, visible_means(self, X))

    def gibbs(self, v: Any, n_steps: int = 1) -> Any:
        """Visible states after block-Gibbs sweeps. Each call draws afresh.

        Args:
            v: (rows, features) or (features,): where the chains start. Bool is the fastest type.
            n_steps: Sweeps.

        Returns:
            Bool states in v's shape and kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).gibbs(np.eye(8), n_steps=10).dtype
            dtype('bool')
        """
        if np.ndim(v) == 1:
            return self.gibbs(v[None] if hasattr(v, "__dlpack__") else np.asarray(v)[None], n_steps)[0]
        return like(v, self._advanced(v, n_steps))

    @with_shared_text
    def sample(
        self,
        n_samples: int = 1,
        *,
        n_steps: int | None = None,
        n_temperatures: int = 1,
        anchors: Any = None,
        random_state: Any = None,
    ) -> np.ndarray:
        """Draws from the model.

        With a layer of at most 20 units the draws are exact. Otherwise, or if `n_steps` or `n_temperatures` is given,
        each comes from its own chain. Annealing weighs the model's modes, and the chains jump between them.

        Args:
            n_samples: How many.
            n_steps: Sweeps of each chain; by default 1,000.
            n_temperatures: Above 1, each chain uses parallel tempering with this many rungs.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            (n_samples, features): a float32 NumPy array of 0 and 1.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).sample(5).shape
            (5, 8)
        """
        return self._sample(n_samples, n_steps, n_temperatures, anchors, random_state).float().numpy()

    @with_shared_text
    def impute(
        self, X: Any, *, draw: bool = False, n_steps: int = 100, anchors: Any = None, random_state: Any = None
    ) -> Any:
        """Fills in missing cells, given the rest of their rows.

        Args:
            X: (rows, features), with NaN for a missing cell.
            draw: Whether a cell gets a sample of 0 or 1, in place of its probability.
            n_steps: Sweeps.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            A filled copy of X, in its kind of array.

        Example:
            >>> fastrbm.BernoulliRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0]).impute([[1, np.nan]])
            array([[1. , 0.5]])
        """
        source = self._open_visible(X)
        filler = self._filler(source, n_steps, anchors, random_state)

        def filled(rows: Tensor) -> Tensor:
            cells = filler.drawn(rows) if draw else filler.expected(rows, filler.visible_means)
            return torch.where(rows.isnan(), cells.to(rows.dtype), rows)

        return like(
            X, self._map_rows(lambda rows: by_completeness(rows, torch.clone, filled), X, source, allow_nan=True)
        )
