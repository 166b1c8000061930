"""Metropolis moves that carry a chain from one mode to another, which Gibbs sweeps cannot do once modes are far apart.

A new hidden state is proposed from q(h), a mixture of p(h | anchor) over some visible rows. The anchors do not depend
on the chains, so the move leaves the model's distribution exactly as it is, however they are chosen.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI


class Given(NamedTuple):
    """For each chain: the visible values that it must keep, and how likely it is to propose from each anchor."""

    values: Tensor
    known: Tensor
    log_chances: Tensor
    running_chances: Tensor


class Jumper:
    """The random stream of some jumps. Nothing here waits for the device."""

    def __init__(self, parameters: Parameters, seed: int) -> None:
        self.parameters = parameters
        self.random = torch.Generator(parameters.weight.device).manual_seed(seed)

    def _uniforms(self, *shape: int) -> Tensor:
        weight = self.parameters.weight
        return torch.rand(shape, generator=self.random, dtype=weight.dtype, device=weight.device)

    def sample(self, probabilities: Tensor) -> Tensor:
        return self._uniforms(*probabilities.shape).lt_(probabilities)

    def visible_from(self, hidden: Tensor) -> Tensor:
        return BERNOULLI.draw(self.parameters.visible_sums(hidden.to(self.parameters.weight.dtype)), self)

    def scouts(self, count: int, sweeps: int) -> Tensor:
        """Visible states reached from random hidden ones. They fall into modes that the model has and the data lack."""
        visible = self.visible_from(self._uniforms(count, len(self.parameters.hidden_bias)).round_())
        for _ in range(sweeps - 1):
            visible = self.visible_from(BERNOULLI.draw(self.parameters.hidden_sums(visible), self))
        return visible

    def given(self, values: Tensor, known: Tensor, anchors: Tensor) -> Given:
        """Anchors that agree with a chain's known values are proposed from more often."""
        logits = self.parameters.visible_sums(BERNOULLI.mean(self.parameters.hidden_sums(anchors)))
        agreement = (values * known) @ logits.T - known.to(logits.dtype) @ BERNOULLI.log_normaliser(logits).T
        log_chances = (agreement / 2).log_softmax(1)  # halved, since one anchor is surer than its whole mode
        return Given(values, known, log_chances, running_chances=log_chances.exp().cumsum(1))

    def jump(self, hidden: Tensor, anchors: Tensor, share: slice = slice(None), given: Given | None = None) -> Tensor:
        """Moves `share` of the chains' hidden states, in place, as it would among them all. Returns which moved."""
        parameters = self.parameters
        sums = parameters.hidden_sums(anchors)
        noise = self._uniforms(len(hidden), sums.shape[1] + 2)[share]
        chosen = noise[:, 0] * len(anchors) if given is None else (given.running_chances < noise[:, :1]).sum(1)
        proposed = noise[:, 2:] < BERNOULLI.mean(sums[chosen.long().clamp_(max=len(anchors) - 1)])

        states = torch.stack([proposed, hidden[share]]).to(sums.dtype)
        from_anchors = states @ sums.T - BERNOULLI.log_normaliser(sums).sum(1)
        visible_sums = states @ parameters.weight.T + parameters.visible_bias
        visible_terms = BERNOULLI.log_normaliser(visible_sums)
        if given is not None:
            from_anchors += given.log_chances
            visible_terms = torch.where(given.known, given.values * visible_sums, visible_terms)
        new, old = states @ parameters.hidden_bias + visible_terms.sum(2) - from_anchors.logsumexp(2)
        accepted = noise[:, 1].log() < new - old
        hidden[share] = torch.where(accepted[:, None], proposed, hidden[share])
        return accepted
