"""Fitted layers as plain PyTorch modules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm.inference.layer import Layer
from fastrbm_kernels.units import Rectified, Units


def _modules(matrix: Tensor, bias: Tensor, units: Units, device: torch.device) -> Iterator[nn.Module]:
    """`matrix` is (outputs, inputs). PyTorch's rectifier has a positive slope of 1, so the matrix takes the rest."""
    gain = units.positive_slope if isinstance(units, Rectified) else 1.0
    if gain <= 0:
        raise ValueError("A layer whose positive_slope is not above 0 has no plain PyTorch form.")
    linear = nn.utils.skip_init(nn.Linear, matrix.shape[1], len(matrix), device=device, dtype=matrix.dtype)
    linear.load_state_dict({"weight": gain * matrix, "bias": gain * bias})
    yield linear
    if not isinstance(units, Rectified):
        yield nn.Sigmoid()
    elif units.negative_slope != gain:
        yield nn.LeakyReLU(units.negative_slope / gain)


def network_of(layers: Sequence[Layer], device: torch.device, unrolled: bool = False) -> nn.Sequential:
    """Up through the layers, and if `unrolled` down again with untied weights. The parameters are copied."""
    modules: list[nn.Module] = []
    for parameters, _, hidden_units in layers:
        modules += _modules(parameters.weight.T, parameters.hidden_bias, hidden_units, device)
    for parameters, visible_units, _ in reversed(layers) if unrolled else ():
        modules += _modules(parameters.weight, parameters.visible_bias, visible_units, device)
    return nn.Sequential(*modules)


@torch.no_grad()
def with_linear_code(autoencoder: nn.Sequential, rows: Tensor) -> nn.Sequential:
    """Replaces the sigmoid in the middle by the straight line that fits it best on these rows, in place.

    A sigmoid that pretraining has saturated passes on about one bit, and no gradient.
    """
    linear = [place for place, module in enumerate(autoencoder) if isinstance(module, nn.Linear)]
    last_up, first_down = linear[len(linear) // 2 - 1], linear[len(linear) // 2]
    if not isinstance(autoencoder[last_up + 1], nn.Sigmoid):
        raise ValueError("linear_code is for a stack whose top layer is a BernoulliRBM.")
    up: Any = autoencoder[last_up]
    down: Any = autoencoder[first_down]
    sums = autoencoder[: last_up + 1](rows).float()
    spread, mean = torch.std_mean(sums, 0, correction=0)
    spread.clamp_(min=0.1)
    activations = sums.sigmoid()
    up.weight /= spread[:, None]
    up.bias.sub_(mean).div_(spread)
    down.bias += (down.weight * activations.mean(0)).sum(1)
    down.weight *= ((sums - mean) / spread * activations).mean(0)
    del autoencoder[last_up + 1]
    return autoencoder
