"""Metropolis moves that carry a chain from one mode to another, which Gibbs sweeps cannot do once modes are far apart.

A new hidden state is proposed from q(h), a mixture of p(h | anchor) over some visible rows. The anchors do not depend
on the chains, so the move leaves the model's distribution exactly as it is, however they are chosen.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm_kernels.reference.random import PhiloxStream
from fastrbm_kernels.state import SCOUT_SWEEPS, Given, Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits


def _scouts(count: int, parameters: Parameters, units: StochasticUnits, stream: PhiloxStream) -> Tensor:
    """They start from random hidden states, and so fall into modes that the model has and the data lack."""
    sums = parameters.weight.new_zeros(count, len(parameters.hidden_bias))
    for _ in range(SCOUT_SWEEPS):
        visible = units.draw(parameters.visible_sums(BERNOULLI.draw(sums, stream)), stream)
        sums = parameters.hidden_sums(visible)
    stream.close()
    return sums


def mode_jumps(
    hidden: Tensor,
    anchors: Tensor,
    parameters: Parameters,
    rng: Tensor,
    scouts: int = 0,
    given: Given | None = None,
    first_chain: int = 0,
    *,
    units: StochasticUnits = BERNOULLI,
    stream_type: Callable[[Tensor, int], PhiloxStream] = PhiloxStream,
) -> Tensor:
    """Offers each chain one jump, in place. Returns which took it. `given` cannot be used with scouts."""
    sums = parameters.hidden_sums(anchors.to(parameters.weight.dtype))
    if scouts:  # every rank makes the same ones
        sums = torch.cat([sums, _scouts(scouts, parameters, units, stream_type(rng, 0))])
    stream = stream_type(rng, first_chain)
    choice, test = stream.uniforms(len(hidden), 2).unbind(1)
    chosen = choice * len(sums) if given is None else (given.log_chances.exp().cumsum(1) < choice[:, None]).sum(1)
    proposed = BERNOULLI.draw(sums[chosen.long().clamp(max=len(sums) - 1)], stream)
    stream.close()

    states = torch.stack([proposed, hidden.to(sums.dtype)])
    from_anchors = states @ sums.T - BERNOULLI.log_normaliser(sums).sum(1)
    visible_sums = states @ parameters.weight.T + parameters.visible_bias
    visible_terms = units.log_normaliser(visible_sums)
    if given is not None:
        from_anchors += given.log_chances
        visible_terms = torch.where(given.known, given.values * visible_sums, visible_terms)
    new, old = states @ parameters.hidden_bias + visible_terms.sum(2) - from_anchors.logsumexp(2)
    accepted = test.log() < new - old
    hidden.copy_(torch.where(accepted[:, None], proposed, hidden))
    return accepted
