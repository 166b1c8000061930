"""Parallel tempering: each chain is a ladder of states, whose first rung is the model and whose last is the base."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm.inference.sweeps import run_sweeps
from fastrbm.runtime.devices import upload
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import Parameters, Tempering


class _Pairing(NamedTuple):
    """The rungs that may swap in one turn."""

    lower_rung: np.ndarray  # of each rung's pair
    partners: Tensor  # each state's place among all chains' states, once it has swapped
    tempering: Tempering


class Exchange:
    """Rounds of sweeps and swaps on `ladders`, (chains, rungs, visible), in place.

    All that rounds have in common is worked out once, as a round is too short to hide many small operations.
    """

    def __init__(
        self, operation: Operation, ladders: Tensor, base_bias: Tensor, sweeps: int, first_chain: int = 0
    ) -> None:
        self.operation = operation
        self.chains, self.rungs, _ = ladders.shape
        self.states = ladders.flatten(0, 1)
        self.sweeps = sweeps
        self.first_state = first_chain * self.rungs
        self.places = torch.arange(len(self.states), device=ladders.device)
        self.pairings = [self._pairing(parity, base_bias) for parity in (0, 1)]

    def _pairing(self, parity: int, base_bias: Tensor) -> _Pairing:
        rung = np.arange(self.rungs)
        partner = (rung + 1 - 2 * ((rung + parity) % 2)).clip(0, self.rungs - 1)
        partners = (self.rungs * np.arange(self.chains)[:, None] + partner).ravel()
        own = (1 - (torch.from_numpy(rung) / (self.rungs - 1)).to(base_bias.dtype) ** 1.5).numpy()
        # With the partner's temperature as the next target, a log-weight is one half of the Metropolis log-ratio.
        temperatures = upload(np.stack([own] * self.sweeps + [own[partner]]), base_bias.device)
        return _Pairing(
            lower_rung=np.minimum(rung, partner),
            partners=upload(partners, base_bias.device),
            tempering=Tempering(temperatures.repeat(1, self.chains), base_bias),
        )

    def round(self, parameters: Parameters, rng: Tensor, turn: int, noise: np.ndarray) -> Tensor:
        """After the sweeps, neighbouring rungs swap by the Metropolis rule, even and odd pairs in turn.

        `noise` has a uniform for each rung of each chain. Returns the first rungs' hidden states.
        """
        pairing = self.pairings[turn % 2]
        hidden, halves = run_sweeps(
            self.operation,
            self.states,
            parameters,
            rng,
            self.sweeps,
            tempering=pairing.tempering,
            first_chain=self.first_state,
        )
        thresholds = upload(np.log(noise)[:, pairing.lower_rung].ravel(), self.states.device)
        swaps = thresholds < halves + halves[pairing.partners]
        origins = torch.where(swaps, pairing.partners, self.places)
        self.states.copy_(self.states[origins])
        return hidden[origins[:: self.rungs]]
