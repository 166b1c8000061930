"""What the two RBMs share as scikit-learn transformers."""

from abc import abstractmethod
from typing import Any

import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from torch import Tensor

from fastrbm.errors import check_count
from fastrbm.model import transformer_output
from fastrbm.training.trainable import Trainable
from fastrbm_kernels.reference.adaptive import activate


class RBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Trainable):
    def transform(self, X: Any) -> Any:
        """The hidden units' activations, or for a Bernoulli RBM their probabilities."""
        return transformer_output(self, X, self._over_visible(self._up, X))

    def inverse_transform(self, X: Any) -> Any:
        """The visible units that these hidden activations stand for."""
        return self._over_hidden(self._down, X)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_count("n_components", self.n_components)

    def _up(self, visible: Tensor) -> Tensor:
        weight, _, bias = self._parameters(visible)
        return self._activate(torch.addmm(bias, visible, weight), hidden=True)

    def _down(self, hidden: Tensor) -> Tensor:
        weight, bias, _ = self._parameters(hidden)
        return self._activate(torch.addmm(bias, hidden, weight.T), hidden=False)

    def _squared_errors(self, visible: Tensor) -> Tensor:
        return (self._down(self._up(visible)) - visible).double().square().mean(1)

    def _activate(self, sums: Tensor, hidden: bool) -> Tensor:
        slopes = self._slopes(hidden)
        return sums.sigmoid_() if slopes is None else activate(sums, slopes)

    @abstractmethod
    def _slopes(self, hidden: bool) -> tuple[float, float] | None:
        """A rectifier's slopes for positive and negative sums, or None for the sigmoid."""
