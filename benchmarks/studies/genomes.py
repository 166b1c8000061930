"""Generated people beside real ones: 805 SNPs of the 1000 Genomes Project, by fastrbm, rbms and scikit-learn."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from benchmarks.studies.peers import PEERS, at_best_rate
from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM, compare
from fastrbm.errors import LikelihoodWarning

HIDDEN, PEERS_UPDATES, SAMPLES = 100, 6000, 2000
PICTURE = Path(__file__).parents[2] / "docs" / "images" / "genomes.png"


def read_genomes(study: Study) -> np.ndarray:
    """Shuffled. A person's two haplotypes are neighbours in the file, and stay so."""
    table = pd.read_csv(study.options.data / "raw" / "805_SNP_1000G_real.hapt.zip", sep=r"\s+", header=None)
    people = table.iloc[:, 2:].to_numpy(np.uint8).reshape(len(table) // 2, 2, -1)
    return np.random.default_rng(0).permutation(people).reshape(len(table), -1)


def measure(seed: int, library: str, rows: np.ndarray, drawn: dict[str, np.ndarray]) -> dict[str, Any]:
    train, validation, test = np.split(rows, [4000, 4500])

    def score(model: BernoulliRBM, scored: np.ndarray = validation) -> float:
        return -float(model.free_energy(scored).mean()) - model.log_partition(anchors=train, n_steps=3000).value

    start = time.process_time()
    if library in PEERS:
        model = at_best_rate(library, train, HIDDEN, PEERS_UPDATES, seed, score)
    else:
        model = BernoulliRBM(HIDDEN, random_state=seed).fit(train)
    seconds = time.process_time() - start
    drawn[library] = model.sample(SAMPLES, anchors=train)
    found = compare(drawn[library], train)
    figures = {name: getattr(found, name).value for name in ("frequency_correlation", "pair_correlation")}
    return {**figures, "score": score(model, test), "processor_seconds": seconds}


def draw(real: np.ndarray, drawn: dict[str, np.ndarray]) -> None:
    figure, components = Figure(figsize=(10, 2.8), dpi=90, layout="constrained"), PCA(2, random_state=0).fit(real)
    panels = {"real": real[:SAMPLES], **drawn}
    for axes, (name, rows) in zip(
        figure.subplots(1, len(panels), sharex=True, sharey=True), panels.items(), strict=True
    ):
        axes.scatter(
            *components.transform(rows).T, s=3, alpha=0.4, linewidths=0, color="C7" if name == "real" else "C0"
        )
        axes.set(title=name, xlabel="first component")
    figure.axes[0].set_ylabel("second component")
    figure.savefig(PICTURE)


if __name__ == "__main__":
    study = Study("genomes", __doc__)
    warnings.simplefilter("ignore", LikelihoodWarning)
    rows, drawn = read_genomes(study), {}
    for library in ("fastrbm", *PEERS):
        study.run(library, 0, measure, library, rows, drawn)
    if len(drawn) > len(PEERS):
        draw(rows, drawn)
