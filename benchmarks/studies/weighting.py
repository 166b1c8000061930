"""How to set beta, the L1 prior, the chain count and the rate, and whether other optimisers beat them.

Every case has 16 hidden units and about 3,000 updates of batch 128. Scores are exact, on the validation rows.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM, ops

HIDDEN, UPDATES, BATCH, SEEDS = 16, 3000, 128, 5
DATA = ("adult", "mushrooms", "nltcs", "mnist_binarized")
BASE: dict[str, Any] = {"learning_rate": 0.5, "n_chains": 128, "gibbs_steps": 5, "batch_size": BATCH}
FEW: dict[str, Any] = {"n_chains": 8, "learning_rate": 0.125}


def falling(done: float) -> float:
    return 1 - 0.9 * done


SETTINGS: dict[str, dict[str, Any]] = {
    "base": {},
    **{f"rate {rate}": {"learning_rate": rate} for rate in (0.125, 1.0)},
    **{f"β {beta}": {"beta": beta} for beta in (0.5, 0.1)},
    "β 1 → 0.1": {"beta": falling},
    "β 0.1 → 1": {"beta": lambda done: falling(1 - done)},
    "rate 0.125, β 0.1": {"learning_rate": 0.125, "beta": 0.1},
    "8 chains, rate 0.125": FEW,
    **{f"8 chains, rate 0.125, β {beta}": {**FEW, "beta": beta} for beta in (0.5, 0.1)},
    "8 chains, rate 0.125, β 1 → 0.1": {**FEW, "beta": falling},
    "512 chains": {"n_chains": 512},
    **{f"γ {l1}": {"l1": l1} for l1 in (1e-4, 1e-3)},
    "1 sweep": {"gibbs_steps": 1},
    "1 sweep, 5 temperatures": {"gibbs_steps": 1, "n_temperatures": 5},
    "sampled hidden states": {"chain_statistic": "sample"},
    "not centred": {"centered": False},
    "averaging": {"averaging": True},
    "averaging, β 0.5": {"averaging": True, "beta": 0.5},
}
# These are not in the package, so they run in the plain loop below.
OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "momentum 0.9, rate 0.05": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9),
    "Adam, rate 0.01": lambda p: torch.optim.Adam(p, 0.01),
    "RMSprop, rate 0.01": lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-4),
}


def _epochs(rows: int) -> int:
    return round(UPDATES / math.ceil(rows / BATCH))


def with_settings(seed: int, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> dict[str, float]:
    start = time.process_time()
    model = BernoulliRBM(HIDDEN, n_iter=_epochs(len(arrays["train"])), random_state=seed, **{**BASE, **settings})
    model.fit(arrays["train"])
    return {"seconds": time.process_time() - start, "score": model.score(arrays["valid"])}


def with_optimiser(seed: int, arrays: dict[str, np.ndarray], make: Any) -> dict[str, float]:
    """The optimiser sees the centred gradient, with the biases as an extra row and column of W."""
    start, data = time.process_time(), torch.tensor(arrays["train"], dtype=torch.float32)
    first = BernoulliRBM(HIDDEN, n_iter=1, learning_rate=1e-9, random_state=seed, device="cpu").fit(data[:5000])
    model = [
        torch.tensor(a).contiguous() for a in (first.components_.T, first.intercept_visible_, first.intercept_hidden_)
    ]
    (weight, visible_bias, hidden_bias), mean = model, data.mean(0)
    change = torch.zeros(len(weight) + 1, HIDDEN + 1)
    solver, random, rng = make([change]), torch.Generator().manual_seed(seed), ops.random_state(seed)
    chains, hidden, rate = data[:BATCH].clone(), torch.empty(BATCH, HIDDEN), solver.defaults["lr"]
    shuffles = [torch.randperm(len(data), generator=random) for _ in range(_epochs(len(data)))]
    batches = [rows for order in shuffles for rows in order.tensor_split(math.ceil(len(data) / BATCH))]

    def statistic(visible: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
        parts = (visible - mean, torch.addmm(hidden_bias, visible, weight).sigmoid() - centre)
        left, right = (torch.nn.functional.pad(part, (0, 1), value=1.0) for part in parts)
        return left.T @ right / len(visible)

    for step, rows in enumerate(batches):
        ops.gibbs_sweeps(chains, hidden, model, rng, BASE["gibbs_steps"])
        centre = torch.addmm(hidden_bias, data[rows], weight).sigmoid().mean(0)
        change.zero_().grad = statistic(chains, centre) - statistic(data[rows], centre)
        solver.param_groups[0]["lr"] = rate * (1 - step / len(batches))
        solver.step()
        weight += change[:-1, :-1]
        visible_bias += change[:-1, -1] - change[:-1, :-1] @ centre
        hidden_bias += change[-1, :-1] - mean @ change[:-1, :-1]
    fitted = BernoulliRBM.from_parameters(*model)
    return {"seconds": time.process_time() - start, "score": fitted.score(arrays["valid"])}


if __name__ == "__main__":
    study = Study("weighting", __doc__)
    data = {name: study.arrays(name) for name in DATA}
    for seed in range(SEEDS):
        for name, arrays in data.items():
            for case, settings in SETTINGS.items():
                study.run(f"{name}: {case}", seed, with_settings, arrays, settings)
            for case, optimiser in OPTIMISERS.items():
                study.run(f"{name}: {case}", seed, with_optimiser, arrays, optimiser)
