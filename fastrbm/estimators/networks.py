"""Fitted layers as plain PyTorch modules."""

from collections.abc import Iterator, Sequence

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
