"""Fits by rbms and scikit-learn, as fastrbm models so that one code scores them all."""

from collections.abc import Callable
from typing import Any

import numpy as np
import sklearn.neural_network
import torch

from fastrbm import BernoulliRBM, interop

BATCH, SWEEPS = 128, 5


def rbms_update(theirs: Any, batch: torch.Tensor, chains: dict, sweeps: int, optimiser: Any) -> dict:
    """What the rbms trainer does for one batch."""
    optimiser.zero_grad(set_to_none=False)
    data = theirs.init_chains(len(batch), start_v=batch)
    chains = theirs.sample_state(chains=chains, n_steps=sweeps)
    theirs.compute_gradient(data=data, chains=chains, centered=True)
    optimiser.step()
    return chains


def with_rbms(rows: Any, hidden: int, updates: int, rate: float, seed: int) -> BernoulliRBM:
    """Its own start and constant rate, with fastrbm's batch, chains and sweeps."""
    torch.manual_seed(seed)
    train = torch.as_tensor(rows).float()
    start = (1e-4 * torch.randn(train.shape[1], hidden), train.mean(0).logit(1e-4).cpu(), torch.zeros(hidden))
    theirs = interop.to_rbms(BernoulliRBM.from_parameters(*start, device=str(train.device)))
    chains, optimiser = theirs.init_chains(BATCH), torch.optim.SGD(theirs.parameters(), rate, maximize=True)
    for _ in range(updates):
        batch = train[torch.randint(len(train), (BATCH,), device=train.device)]
        chains = rbms_update(theirs, batch, chains, SWEEPS, optimiser)
    return interop.from_rbms(theirs, random_state=seed)


def with_sklearn(rows: np.ndarray, hidden: int, updates: int, rate: float, seed: int) -> BernoulliRBM:
    """It has one sweep an update, and as many chains as a batch has rows."""
    settings = {"learning_rate": rate, "batch_size": BATCH, "n_iter": updates * BATCH // len(rows)}
    theirs = sklearn.neural_network.BernoulliRBM(hidden, random_state=seed, **settings).fit(rows.astype(np.float32))
    return interop.from_sklearn(theirs, random_state=seed)


PEERS = {"rbms": with_rbms, "scikit-learn": with_sklearn}


def at_best_rate(
    peer: str, rows: np.ndarray, hidden: int, updates: int, seed: int, score: Callable[[BernoulliRBM], float]
) -> BernoulliRBM:
    """Of the two libraries' default rates, the one with the higher `score`."""
    return max((PEERS[peer](rows, hidden, updates, rate, seed) for rate in (0.01, 0.1)), key=score)
