"""A Bernoulli RBM as a torch.nn module, for any optimiser or training framework."""

from typing import Self

import torch
from torch import Tensor, nn

from fastrbm import ops
from fastrbm.errors import check_count
from fastrbm.estimators import bernoulli_rbm
from fastrbm.inference.likelihood import free_energy
from fastrbm.inference.sampling import starting_points
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI

__all__ = ["BernoulliRBM"]


class BernoulliRBM(nn.Module):
    """A Bernoulli RBM with ordinary parameters, and persistent chains that run on fastrbm's kernels.

    The chains and their random state are buffers, so they move with `.to()` and are part of `state_dict()`.

    Args:
        n_visible, n_hidden: The units in each layer.
        n_chains: Persistent chains.
        gibbs_steps: Their sweeps for each `loss`.
        seed: Of the weights and the chains; by default a draw from PyTorch's generator.

    Attributes:
        weight, visible_bias, hidden_bias: (n_visible, n_hidden), (n_visible,) and (n_hidden,).

    Example:
        >>> rbm = fastrbm.nn.BernoulliRBM(8, 4)
        >>> optimiser = torch.optim.Adam(rbm.parameters())
        >>> rbm.loss(torch.eye(8)).backward()
        >>> optimiser.step()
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
        """A module with a copy of an estimator's parameters, and chains that start near its distribution.

        Args:
            estimator: A fitted `fastrbm.BernoulliRBM`.
            n_chains, gibbs_steps: As for the constructor.

        Example:
            >>> estimator = fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8))
            >>> fastrbm.nn.BernoulliRBM.from_estimator(estimator)
            BernoulliRBM(8, 4, n_chains=128, gibbs_steps=1)
        """
        model = estimator._model()
        parameters = model.parameters
        module = cls(len(parameters.visible_bias), len(parameters.hidden_bias), n_chains, gibbs_steps)
        chains = starting_points(model, n_chains, int(module.rng[0]))
        module.load_state_dict({**parameters._asdict(), "chains": chains}, strict=False)
        return module.to(estimator._handover_device())

    def to_estimator(self) -> bernoulli_rbm.BernoulliRBM:
        """A copy with the estimator's likelihood, sampling and saving.

        Example:
            >>> fastrbm.nn.BernoulliRBM(8, 4).to_estimator().sample(3).shape
            (3, 8)
        """
        return bernoulli_rbm.BernoulliRBM.from_parameters(*self._model(), device=str(self.weight.device))

    def _model(self) -> Parameters:
        return Parameters(self.weight, self.visible_bias, self.hidden_bias)

    def forward(self, visible: Tensor) -> Tensor:
        """The hidden units' probabilities, (..., n_hidden).

        Args:
            visible: (..., n_visible).

        Example:
            >>> fastrbm.nn.BernoulliRBM(8, 4)(torch.eye(8)).shape
            torch.Size([8, 4])
        """
        return BERNOULLI.mean(nn.functional.linear(visible.to(self.weight.dtype), self.weight.T, self.hidden_bias))

    def free_energy(self, visible: Tensor) -> Tensor:
        """Differentiable, one value a row, and in fp32 or better even under autocast.

        Args:
            visible: (rows, n_visible).

        Example:
            >>> fastrbm.nn.BernoulliRBM(8, 4).free_energy(torch.eye(8)).shape
            torch.Size([8])
        """
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(visible.device.type, enabled=False):
            return free_energy(visible.to(dtype), self._model())

    def advance(self, gibbs_steps: int | None = None) -> Tensor:
        """Moves the chains on, and returns a copy of their visible states, (n_chains, n_visible).

        Args:
            gibbs_steps: Sweeps; by default the module's own.

        Example:
            >>> fastrbm.nn.BernoulliRBM(8, 4, n_chains=5).advance(100).shape
            torch.Size([5, 8])
        """
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        model = [parameter.detach().to(dtype) for parameter in self._model()]
        ops.gibbs_sweeps(
            self.chains, self.hidden_chains, model, self.rng, self.gibbs_steps if gibbs_steps is None else gibbs_steps
        )
        return self.chains.to(dtype)

    def loss(self, visible: Tensor) -> Tensor:
        """A scalar whose gradient is PCD's estimate of the negative log-likelihood's. Its value is not a likelihood.

        The chains advance only in training mode.

        Args:
            visible: (rows, n_visible): a batch of data in [0, 1].

        Example:
            >>> fastrbm.nn.BernoulliRBM(8, 4).loss(torch.eye(8)).requires_grad
            True
        """
        chains = self.advance() if self.training else self.chains
        return self.free_energy(visible).mean() - self.free_energy(chains).mean()

    def extra_repr(self) -> str:
        visible, hidden = self.weight.shape
        return f"{visible}, {hidden}, n_chains={len(self.chains)}, gibbs_steps={self.gibbs_steps}"
