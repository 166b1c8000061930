"""Default settings against published figures, and the annealed estimate against known values."""

import time
from typing import Any

import numpy as np
import scipy.io
import sklearn.neural_network

from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM, ReluRBM, interop


def timed(model: Any, rows: np.ndarray) -> dict[str, float]:
    start = time.process_time()
    model.fit(rows)
    return {"processor_seconds": time.process_time() - start, "epochs": model.n_iter_}


def defaults(seed: int, study: Study, name: str, hidden: int) -> dict[str, Any]:
    """The exact test log-likelihood, and whether the annealed interval would have covered it."""
    arrays, model = study.arrays(name), BernoulliRBM(hidden, random_state=seed)
    train = np.concatenate([arrays["train"], arrays["valid"]]) if "mnist" in name else arrays["train"]
    figures = {**timed(model, train), "score": model.score(arrays["test"])}
    exact, annealed = model.log_partition().value, model.log_partition("annealed")
    return {**figures, "annealing_error": annealed.value - exact, "covered": annealed.lower <= exact <= annealed.upper}


def coverage(seed: int, study: Study, name: str) -> dict[str, Any]:
    """A shorter fit, annealed with its chains and again as bare parameters."""
    train = study.arrays(name)["train"][:2000]
    model = BernoulliRBM(14, n_iter=200, random_state=seed).fit(train)
    bare = BernoulliRBM.from_parameters(model.components_.T, model.intercept_visible_, model.intercept_hidden_)
    exact, estimates = (
        model.log_partition().value,
        [m.log_partition("annealed", random_state=seed) for m in (model, bare)],
    )
    return {
        "covered": [z.lower <= exact <= z.upper for z in estimates],
        "widths": [round(z.upper - z.lower, 3) for z in estimates],
    }


def trained_elsewhere(seed: int, study: Study) -> dict[str, Any]:
    file = scipy.io.loadmat(study.options.data / "mnistvh_CD25.mat")
    model = BernoulliRBM.from_parameters(file["vishid"], file["visbiases"][0], file["hidbiases"][0], random_state=seed)
    start = time.process_time()
    log_z = model.log_partition()
    figures = {name: getattr(log_z, name) for name in ("value", "forward", "reverse", "lower", "upper")}
    score = model.score(study.arrays("mnist_binarized")["test"])
    return {**figures, "score": score, "processor_seconds": time.process_time() - start}


def fidelity(seed: int, study: Study) -> dict[str, float]:
    rows, amplitudes = (np.loadtxt(study.options.data / "raw" / f"tfim1d_{name}.txt") for name in ("data", "psi"))
    model, states = BernoulliRBM(10, random_state=seed), np.arange(1024)[:, None] >> np.arange(9, -1, -1) & 1
    figures = timed(model, rows)
    return {**figures, "score": float(np.exp(model.log_likelihood(states) / 2) @ amplitudes[:, 0]) ** 2}


def relu_error(seed: int, study: Study) -> dict[str, float]:
    arrays, model = study.grey_mnist(), ReluRBM(128, batch_size=128, n_iter=5, random_state=seed)
    return {**timed(model, arrays["train"]), "score": -model.score(arrays["test"])}


def against_sklearn(seed: int, study: Study, by_label: bool) -> dict[str, float]:
    """scikit-learn gets its best rate, as judged on the test rows."""
    arrays = study.grey_mnist()
    order = np.argsort(arrays["train_labels"][:5000], kind="stable") if by_label else np.arange(5000)
    train, test = arrays["train"][order] > 0.5, arrays["test"] > 0.5
    rivals = [
        sklearn.neural_network.BernoulliRBM(12, learning_rate=rate, n_iter=20, random_state=seed).fit(train)
        for rate in (0.003, 0.01, 0.03, 0.1)
    ]
    theirs = max(interop.from_sklearn(rival).score(test) for rival in rivals)
    return {"score": BernoulliRBM(12, random_state=seed).fit(train).score(test), "sklearn": theirs}


if __name__ == "__main__":
    study = Study("published", __doc__)
    for seed in range(5):
        for name in ("mushrooms", "adult"):
            study.run(f"{name}, 23 hidden", seed, defaults, study, name, 23)
        for name in ("mushrooms", "adult", "nltcs", "mnist_binarized"):
            study.run(f"coverage: {name}", seed, coverage, study, name)
    for seed in range(3):
        study.run("nltcs, 23 hidden", seed, defaults, study, "nltcs", 23)
        study.run("MNIST, 20 hidden", seed, defaults, study, "mnist_binarized", 20)
        study.run("quantum state", seed, fidelity, study)
        study.run("ReLU MNIST", seed, relu_error, study)
    study.run("CD-25", 0, trained_elsewhere, study)
    for by_label in (False, True):
        study.run("scikit-learn, sorted" if by_label else "scikit-learn, shuffled", 0, against_sklearn, study, by_label)
