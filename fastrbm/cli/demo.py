"""Both models on scikit-learn's handwritten digits, judged on rows that they never saw."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from fastrbm import BernoulliRBM, ReluRBM
from fastrbm.cli.environment import environment


def run_demo(device: str, folder: Path) -> dict[str, Any]:
    report: dict[str, Any] = {"device": environment(device)["device"]}
    train, test = np.split(np.random.default_rng(0).permutation(load_digits().data / 16), [1500])
    relu = ReluRBM(32, random_state=0, verbose=1, device=device).fit(train)
    report["route"] = relu.route_
    report["relu_held_out_error"] = -relu.score(test)
    report["error_of_predicting_the_mean"] = float(np.mean((test - train.mean(0)) ** 2))

    train_bits, test_bits = train >= 0.5, test >= 0.5
    bernoulli = BernoulliRBM(20, random_state=0, verbose=1, device=device).fit(train_bits)
    rates = (train_bits.sum(0) + 0.5) / (len(train) + 1)
    report["bernoulli_held_out_log_likelihood"] = bernoulli.score(test_bits)
    report["log_likelihood_of_independent_pixels"] = float(np.log(np.where(test_bits, rates, 1 - rates)).sum(1).mean())

    if find_spec("matplotlib") is None:
        return {**report, "pictures": "none, as matplotlib is not installed"}
    from fastrbm import plots

    folder.mkdir(parents=True, exist_ok=True)
    pictures = {folder / "relu.png": (relu, test), folder / "bernoulli.png": (bernoulli, test_bits)}
    for path, (model, rows) in pictures.items():
        plots.sheet(plots.drawings(model, rows[:12])).savefig(path)
    return {**report, "pictures": [str(path) for path in pictures]}
