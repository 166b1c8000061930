"""Default fits of stiff data, short and long, against independent columns; and a magnet at several temperatures."""

import warnings
from functools import cache
from typing import Any

import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

from benchmarks.studies.genomes import read_genomes
from benchmarks.studies.mode_cases import magnet
from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM
from fastrbm.errors import LikelihoodWarning

TRAINING_ROWS, TEST_ROWS, SIDE = 4000, 500, 12
SEEDS = {3: 10, 15: 10, "auto": 2}


def patches() -> np.ndarray:
    """Of 16 by 16 pixels in colour, from scikit-learn's two photographs."""
    images = (load_sample_image(name) for name in ("china.jpg", "flower.jpg"))
    rows = np.vstack([extract_patches_2d(image, (16, 16), max_patches=2500, random_state=0) for image in images])
    return np.random.default_rng(0).permutation(rows.reshape(len(rows), -1) / np.float32(255))


def against_independence(seed: int, rows: np.ndarray, hidden: int, epochs: int | str) -> dict[str, Any]:
    train, test = rows[:TRAINING_ROWS], rows[-TEST_ROWS:]
    test = np.random.default_rng(0).random(test.shape) < test
    means = (train.sum(0) + 0.5) / (len(train) + 1)
    model = BernoulliRBM(hidden, n_iter=epochs, random_state=seed).fit(train)
    log_z = model.log_partition("annealed", n_chains=32, n_steps=400, anchors=train)
    return {
        "score": -float(model.free_energy(test).mean()) - log_z.value,
        "independent": float((test @ np.log(means) + ~test @ np.log1p(-means)).mean()),
        "collapses": model.diagnostics_["collapses"],
    }


@cache
def lattices(temperature: float) -> np.ndarray:
    return magnet(np.random.default_rng(0), temperature, SIDE)[0]


def energy_and_magnetisation(rows: np.ndarray) -> np.ndarray:
    spins = 2.0 * rows.reshape(-1, SIDE, SIDE) - 1
    return np.array([-(spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).mean(), abs(spins.mean((1, 2))).mean()])


def physics(seed: int, temperature: float, hidden: int) -> dict[str, Any]:
    """The samples' errors, as shares of the training rows' values."""
    train = lattices(temperature)
    samples = BernoulliRBM(hidden, random_state=seed).fit(train).sample(5000, n_steps=200)
    errors = energy_and_magnetisation(samples) / energy_and_magnetisation(train) - 1
    return dict(zip(("energy", "magnetisation"), errors.tolist(), strict=True))


if __name__ == "__main__":
    study = Study("stability", __doc__)
    warnings.simplefilter("ignore", LikelihoodWarning)
    for name, rows in {"genomes": read_genomes(study), "patches": patches()}.items():
        for epochs, seeds in SEEDS.items():
            for hidden in (32, 256, 1024):
                for seed in range(seeds):
                    study.run(f"{name}, {hidden} hidden: {epochs}", seed, against_independence, rows, hidden, epochs)
    for temperature in (1.8, 2.27, 3.0):
        for hidden in (14, 64, 256):
            for seed in range(3):
                study.run(f"magnet, {hidden} hidden: {temperature}", seed, physics, temperature, hidden)
