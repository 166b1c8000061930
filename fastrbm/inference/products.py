"""A layer's sums for many rows. On a CPU they go to oneDNN, which on AMD's is twice as fast as PyTorch's default."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrbm_kernels.state import Parameters

# With fewer rows or multiply-adds, its copies cost more than it saves.
_FEWEST_ROWS, _FEWEST_MULTIPLY_ADDS = 128, 2**23
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def _sums(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    is_large = len(rows) >= _FEWEST_ROWS and len(rows) * weight.numel() >= _FEWEST_MULTIPLY_ADDS
    if _HAS_ONEDNN and is_large and rows.device.type == "cpu" and rows.dtype == torch.float32:
        return linear(rows.contiguous().to_mkldnn(), weight.T.contiguous(), bias).to_dense()
    return torch.addmm(bias, rows, weight)


def hidden_sums(visible: Tensor, parameters: Parameters) -> Tensor:
    """In the rows' type."""
    weight, _, bias = parameters.to(visible)
    return _sums(visible, weight, bias)


def visible_sums(hidden: Tensor, parameters: Parameters) -> Tensor:
    weight, bias, _ = parameters.to(hidden)
    return _sums(hidden, weight.T, bias)
