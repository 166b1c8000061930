"""A Bernoulli RBM as a torch.nn module, for any optimiser or training framework."""

from typing import Self

import torch
from torch import Tensor, nn

from fastrbm import bernoulli_rbm, ops
from fastrbm.errors import check_count
from fastrbm.likelihood import free_energy
from fastrbm_kernels.state import Parameters


class BernoulliRBM(nn.Module):
    """Ordinary parameters, with persistent chains that run on fastrbm's kernels.

    The chains and their random state are buffers, so they move with `.to()` and are part of `state_dict()`.
    `seed` defaults to a draw from PyTorch's generator.
    """

    chains: Tensor
    hidden_chains: Tensor
    rng: Tensor

    def __init__(
        self, n_visible: int, n_hidden: int, n_chains: int = 128, gibbs_steps: int = 1, seed: int | None = None
    ) -> None:
        super().__init__()
        for name, count in dict(
            n_visible=n_visible, n_hidden=n_hidden, n_chains=n_chains, gibbs_steps=gibbs_steps
        ).items():
            check_count(name, count)
        self.gibbs_steps = gibbs_steps
        # Drawn on the host, so that a seed gives the same module on every device.
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        random = torch.Generator().manual_seed(seed)
        weight = 0.01 * torch.randn(n_visible, n_hidden, generator=random, device="cpu")
        chains = torch.rand(n_chains, n_visible, generator=random, device="cpu") < 0.5
        device = torch.get_default_device()
        self.weight = nn.Parameter(weight.to(device))
        self.visible_bias = nn.Parameter(torch.zeros(n_visible, device=device))
        self.hidden_bias = nn.Parameter(torch.zeros(n_hidden, device=device))
        self.register_buffer("chains", chains.to(device))
        self.register_buffer("hidden_chains", torch.zeros(n_chains, n_hidden, dtype=torch.bool, device=device))
        self.register_buffer("rng", ops.random_state(seed, device))

    @classmethod
    def from_estimator(cls, estimator: bernoulli_rbm.BernoulliRBM, n_chains: int = 128, gibbs_steps: int = 1) -> Self:
        parameters = estimator._parameters()
        module = cls(len(parameters.visible_bias), len(parameters.hidden_bias), n_chains, gibbs_steps)
        chains = estimator._starting_points(n_chains, int(module.rng[0]))
        module.load_state_dict({**parameters._asdict(), "chains": chains}, strict=False)
        return module.to(estimator._handover_device())

    def to_estimator(self) -> bernoulli_rbm.BernoulliRBM:
        """A copy with the estimator's likelihood, sampling and saving."""
        return bernoulli_rbm.BernoulliRBM.from_parameters(*self._model(), device=str(self.weight.device))

    def _model(self) -> Parameters:
        return Parameters(self.weight, self.visible_bias, self.hidden_bias)

    def forward(self, visible: Tensor) -> Tensor:
        """The hidden units' probabilities."""
        return nn.functional.linear(visible.to(self.weight.dtype), self.weight.T, self.hidden_bias).sigmoid()

    def free_energy(self, visible: Tensor) -> Tensor:
        """Differentiable, one value a row, and in fp32 or better even under autocast."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(visible.device.type, enabled=False):
            return free_energy(visible.to(dtype), Parameters(*(parameter.to(dtype) for parameter in self._model())))

    def advance(self, gibbs_steps: int | None = None) -> Tensor:
        """Moves the chains on, and returns a copy of their visible states."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        model = [parameter.detach().to(dtype) for parameter in self._model()]
        ops.gibbs_sweeps(
            self.chains, self.hidden_chains, model, self.rng, self.gibbs_steps if gibbs_steps is None else gibbs_steps
        )
        return self.chains.to(dtype)

    def loss(self, visible: Tensor) -> Tensor:
        """Its gradient is PCD's estimate of the negative log-likelihood's; its value is not a likelihood.

        The chains advance only in training mode.
        """
        chains = self.advance() if self.training else self.chains
        return self.free_energy(visible).mean() - self.free_energy(chains).mean()

    def extra_repr(self) -> str:
        visible, hidden = self.weight.shape
        return f"{visible}, {hidden}, n_chains={len(self.chains)}, gibbs_steps={self.gibbs_steps}"
