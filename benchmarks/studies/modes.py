"""Whether default fits give each mode of the data its share, and whether samples and log Z tell the truth."""

import time
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from benchmarks.studies.mode_cases import CASES
from benchmarks.studies.peers import PEERS, at_best_rate
from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM
from fastrbm.errors import LikelihoodWarning
from fastrbm.inference.annealing import Annealer, log_mean

TRAINING_ROWS, SAMPLES, ENUMERABLE = 4000, 4000, 20
ANNEALING_STEPS = 12_000  # shared by the modes
WIDTHS, SEEDS, STREAM_SEEDS = (14, 64, 256), 5, 2
# A stream, and each of the other libraries, gets about so many updates.
UPDATES = 8000


@cache
def case(name: str) -> tuple[np.ndarray, ...]:
    """Training, validation and test rows, and each mode's mean."""
    rows, modes = CASES[name](np.random.default_rng(0))
    means = np.stack([rows[modes == mode].mean(0) for mode in range(modes.max() + 1)])
    return rows[:TRAINING_ROWS], *np.array_split(rows[TRAINING_ROWS:], 2), means


def nearest(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return (rows @ means.T - np.square(means).sum(1) / 2).argmax(1)


def shares(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return np.bincount(nearest(rows, means), minlength=len(means)) / len(rows)


def own_shares(model: BernoulliRBM, rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    """From exact samples where there are any, and else by annealing from each true mode's mean."""
    if model.n_components <= ENUMERABLE:
        return shares(model.sample(200_000, random_state=0), means)
    masses = []
    for mode in range(len(means)):
        own = rows[nearest(rows, means) == mode].astype(np.float32)
        base_bias = torch.tensor(np.r_[own.mean(0), model.transform(own).mean(0)]).logit(eps=0.01)
        annealer = Annealer(model._model()._replace(base_bias=base_bias), seed=mode)
        ends, log_weights = annealer.forward(chains=256, steps=ANNEALING_STEPS // len(means))
        log_weights[nearest(ends.numpy(), means) != mode] = -torch.inf
        masses.append(annealer.base_log_partition + log_mean(log_weights)[0])
    return softmax(masses)


def distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).sum() / 2)


def measure(seed: int, name: str, hidden: int) -> dict[str, Any]:
    train, _, test, means = case(name)
    start = time.process_time()
    model = BernoulliRBM(hidden, random_state=seed, device="cpu").fit(train)
    figures = {
        "processor_seconds": time.process_time() - start,
        "jump_acceptance": model.diagnostics_["jump_acceptance"],
    }
    own = own_shares(model, train, means)
    figures["model_to_data"] = distance(own, shares(train, means))
    figures["samples_to_model"] = distance(shares(model.sample(SAMPLES, n_steps=100), means), own)
    figures["score"] = model.score(test)
    if hidden <= ENUMERABLE:
        exact, annealed = model.log_partition().value, model.log_partition("annealed")
        figures |= {"annealing_error": annealed.value - exact, "covered": annealed.lower <= exact <= annealed.upper}
    return figures


def in_another_way(seed: int, name: str, hidden: int, way: str) -> dict[str, Any]:
    """By a peer, or by partial_fit."""
    train, validation, test, means = case(name)
    if way in PEERS:
        model = at_best_rate(way, train, hidden, UPDATES, seed, score=lambda model: model.score(validation))
    else:
        model = BernoulliRBM(hidden, random_state=seed, device="cpu")
        for _ in range(UPDATES * 128 // len(train)):
            model.partial_fit(train)
    return {
        "model_to_data": distance(own_shares(model, train, means), shares(train, means)),
        "score": model.score(test),
    }


if __name__ == "__main__":
    study = Study("modes", __doc__, needs_data=False)
    warnings.simplefilter("ignore", LikelihoodWarning)
    for hidden in WIDTHS:
        for name in CASES:
            for seed in range(SEEDS):
                study.run(f"{name}, {hidden} hidden", seed, measure, name, hidden)
            for seed in range(STREAM_SEEDS):
                study.run(f"{name}, {hidden} hidden: stream", seed, in_another_way, name, hidden, "stream")
            for peer in PEERS if hidden <= ENUMERABLE else ():
                study.run(f"{name}, {hidden} hidden: {peer}", 0, in_another_way, name, hidden, peer)
