"""One weight matrix between two kinds of unit, and the passes through it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastrbm.inference.products import hidden_sums, visible_sums
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import Units


class Layer(NamedTuple):
    """Each pass works in the type of its rows."""

    parameters: Parameters
    visible_units: Units
    hidden_units: Units

    def up(self, visible: Tensor) -> Tensor:
        return self.hidden_units.mean(hidden_sums(visible, self.parameters))

    def down(self, hidden: Tensor) -> Tensor:
        return self.visible_units.mean(visible_sums(hidden, self.parameters))

    def squared_errors(self, visible: Tensor) -> Tensor:
        return errors_through([self], visible)

    def idle_units(self, visible: Tensor) -> list[int]:
        if len(visible) < 16:  # a few rows cannot tell
            return []
        return self.hidden_units.idle(hidden_sums(visible, self.parameters)).nonzero()[:, 0].tolist()


def mean_squared_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """For each row, in float64."""
    return (outputs - targets).double().square().mean(1)


def up_through(layers: Sequence[Layer], visible: Tensor) -> Tensor:
    for layer in layers:
        visible = layer.up(visible)
    return visible


def down_through(layers: Sequence[Layer], hidden: Tensor) -> Tensor:
    for layer in reversed(layers):
        hidden = layer.down(hidden)
    return hidden


def errors_through(layers: Sequence[Layer], visible: Tensor) -> Tensor:
    """Each row's mean squared error, after going up through all the layers and down again."""
    return mean_squared_errors(down_through(layers, up_through(layers, visible)), visible)
