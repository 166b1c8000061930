"""Block-Gibbs sweeps: plain, tempered or clamped."""

import torch
from torch import Tensor

from fastrbm_kernels.reference.random import PhiloxStream, StreamType
from fastrbm_kernels.state import Parameters, Tempering


def gibbs_sweeps(
    visible: Tensor,
    hidden: Tensor,
    parameters: Parameters,
    rng: Tensor,
    sweeps: int,
    tempering: Tempering | None = None,
    clamped: Tensor | None = None,
    first_chain: int = 0,
    *,
    stream_type: StreamType = PhiloxStream,
) -> Tensor:
    """Draws hidden then visible units `sweeps` times, in place. Returns the log-weights, empty unless tempered."""
    weight, visible_bias, hidden_bias = parameters
    stream, v = stream_type(rng, first_chain), visible.to(weight.dtype)
    log_weights = weight.new_zeros(0 if tempering is None else len(v), dtype=torch.float64)
    if tempering is not None:
        visible_bias = visible_bias - tempering.base_bias
    for sweep in range(sweeps):
        logits = torch.addmm(hidden_bias, v, weight)
        if tempering is not None:
            now, following = tempering.inverse_temperatures[sweep : sweep + 2]
            logits.mul_(now[:, None])
        h = stream.sample(logits.sigmoid_())
        logits = field = torch.addmm(visible_bias, h, weight.T)
        if tempering is not None:
            logits = (field * now[:, None]).add_(tempering.base_bias)
        drawn = stream.sample(logits.sigmoid_())
        v = drawn if clamped is None else torch.where(clamped, v, drawn)
        if tempering is not None:
            log_weights += (following - now) * torch.addmv(field.mul_(v).sum(1), h, hidden_bias)
    visible.copy_(v if clamped is None else torch.where(clamped, visible, v.to(visible.dtype)))
    hidden.copy_(h)
    stream.close()
    return log_weights
