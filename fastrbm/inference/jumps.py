"""Metropolis moves that carry a chain from one mode to another, which Gibbs sweeps cannot do once modes are far apart.

A new hidden state is proposed from q(h), the mean of p(h | anchor) over some visible rows. The anchors do not depend on
the chains, so the move leaves the model's distribution exactly as it is, however they are chosen.
"""

import torch
from torch import Tensor

from fastrbm.inference.likelihood import free_energy
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI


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

    def scouts(self, count: int, sweeps: int) -> Tensor:
        """Visible states reached from random hidden ones. They fall into modes that the model has and the data lack."""
        hidden = self._uniforms(count, len(self.parameters.hidden_bias)).round_()
        visible = BERNOULLI.draw(self.parameters.visible_sums(hidden), self)
        for _ in range(sweeps - 1):
            hidden = BERNOULLI.draw(self.parameters.hidden_sums(visible), self)
            visible = BERNOULLI.draw(self.parameters.visible_sums(hidden), self)
        return visible

    def jump(self, hidden: Tensor, anchors: Tensor, share: slice = slice(None)) -> Tensor:
        """Moves `share` of the chains' hidden states, in place, as it would among them all. Returns which moved."""
        weight, visible_bias, hidden_bias = self.parameters
        sums = self.parameters.hidden_sums(anchors)
        chosen = torch.randint(len(anchors), (len(hidden),), generator=self.random, device=weight.device)[share]
        noise = self._uniforms(len(hidden), len(hidden_bias) + 1)[share]
        proposed = noise[:, 1:] < BERNOULLI.mean(sums[chosen])

        states = torch.cat([proposed, hidden[share]]).to(weight.dtype)
        log_proposal = (states @ sums.T - BERNOULLI.log_normaliser(sums).sum(1)).logsumexp(1)
        log_model = -free_energy(states, Parameters(weight.T, hidden_bias, visible_bias))
        new, old = (log_model - log_proposal).view(2, len(proposed))
        accepted = noise[:, 0].log() < new - old
        hidden[share] = torch.where(accepted[:, None], proposed, hidden[share])
        return accepted
