"""Block-Gibbs sweeps: plain, tempered or clamped."""

import torch
from torch import Tensor

from fastrbm_kernels.reference.random import PhiloxStream, StreamType
from fastrbm_kernels.state import Parameters, Tempering
from fastrbm_kernels.units import BERNOULLI, StochasticUnits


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
    units: StochasticUnits = BERNOULLI,
    stream_type: StreamType = PhiloxStream,
) -> Tensor:
    """Draws hidden then visible units `sweeps` times, in place. Returns the log-weights, empty unless tempered."""
    stream = stream_type(rng, first_chain)
    v = visible.to(parameters.weight.dtype)
    log_weights = v.new_zeros(0 if tempering is None else len(v), dtype=torch.float64)
    for sweep in range(sweeps):
        if tempering is None:
            h = BERNOULLI.draw(parameters.hidden_sums(v), stream)
            drawn = units.draw(parameters.visible_sums(h), stream)
            v = drawn if clamped is None else torch.where(clamped, v, drawn)
        else:
            now, following = tempering.inverse_temperatures[sweep : sweep + 2]
            weight, visible_bias, hidden_bias = parameters
            visible_base, hidden_base = tempering.base_bias.split(list(weight.shape))
            beyond_base = Parameters(weight, visible_bias - visible_base, hidden_bias - hidden_base)
            h = BERNOULLI.draw(beyond_base.hidden_sums(v).mul_(now[:, None]).add_(hidden_base), stream)
            field = beyond_base.visible_sums(h)
            drawn = units.draw((field * now[:, None]).add_(visible_base), stream)
            v = drawn if clamped is None else torch.where(clamped, v, drawn)
            log_weights += (following - now) * torch.addmv(field.mul_(v).sum(1), h, beyond_base.hidden_bias)
    visible.copy_(v if clamped is None else torch.where(clamped, visible, v.to(visible.dtype)))
    hidden.copy_(h)
    stream.close()
    return log_weights
