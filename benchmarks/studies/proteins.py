"""Protein families by a default RBM, beside rbms's Potts model with five times as long to train; and a Potts sweep."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

from benchmarks.studies.peers import BATCH, SWEEPS, rbms_update
from benchmarks.studies.study import Study
from fastrbm import RBM, interop
from fastrbm.data.sequences import reweighted
from fastrbm.files import read_records
from fastrbm.runtime.devices import CPU

HIDDEN, RIVALS_TIME, RIVALS_RATES, SAMPLES = 100, 5, (0.01, 0.1, 0.5), 20_000


def weighted_codes(model: RBM, sequences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    return reweighted(model._schema.encode(sequences), None, model._schema.units, model.identity, CPU)


def by_rbms(like: RBM, sequences: list[str], rate: float, seconds: float, seed: int) -> RBM:
    """Its own start and a constant rate, with fastrbm's weights, batch, chains and sweeps."""
    torch.manual_seed(seed)
    codes, weights = map(torch.from_numpy, weighted_codes(like, sequences))
    theirs = interop.to_rbms(like)
    theirs.weight_matrix.normal_(0, 1e-4)
    theirs.hbias.zero_()
    counts = torch.einsum("r,rsc->sc", weights, torch.nn.functional.one_hot(codes.long(), 21).double())
    theirs.vbias.copy_((counts / weights.sum() + 1e-4).log())
    chains, optimiser = theirs.init_chains(BATCH), torch.optim.SGD(theirs.parameters(), rate, maximize=True)
    end = time.process_time() + seconds
    while time.process_time() < end:
        for rows in torch.multinomial(weights, 16 * BATCH, replacement=True).split(BATCH):
            chains = rbms_update(theirs, codes[rows].float(), chains, SWEEPS, optimiser)
    return interop.from_rbms(theirs, random_state=seed)


def timed_fit(sequences: list[str], seed: int) -> tuple[RBM, float]:
    RBM(HIDDEN, n_iter=4, device="cpu").fit(sequences[:2000])  # compiles
    start = time.process_time()
    return RBM(HIDDEN, random_state=seed, device="cpu").fit(sequences), time.process_time() - start


def correlations(model: RBM, train: list[str]) -> dict[str, float]:
    """With the reweighted data's frequencies, and with its connected correlations between different sites."""
    units, (codes, weights) = model._schema.units, weighted_codes(model, train)
    samples = model._schema.encode(model.sample(SAMPLES, n_steps=300, anchors=train))
    real, made = (units.expand(torch.from_numpy(rows)).numpy() for rows in (codes, samples))
    site = np.array(model._schema.column_of_unit)
    pairs = site[:, None] < site
    return {
        "frequencies": float(np.corrcoef(np.average(real, 0, weights), made.mean(0))[0, 1]),
        "pairs": float(np.corrcoef(np.cov(real.T, aweights=weights)[pairs], np.cov(made.T)[pairs])[0, 1]),
    }


def family(seed: int, sequences: list[str], figures: Callable[..., dict[str, float]], rates: tuple[float, ...]) -> dict:
    """Every fifth distinct sequence is for the test, and every twentieth chooses rbms's rate."""
    test, validation = sequences[::5], sequences[1::20]
    train = [sequence for number, sequence in enumerate(sequences) if number % 5 and number % 20 != 1]
    ours, seconds = timed_fit(train, seed)
    rivals = {rate: by_rbms(ours, train, rate, RIVALS_TIME * seconds, seed) for rate in rates}
    for rival in rivals.values():
        rival.log_partition(anchors=train)
    rate = max(rivals, key=lambda rate: rivals[rate].score(validation))
    found: dict[str, Any] = {"processor_seconds": seconds, "rbms rate": rate}
    for name, model in {"fastrbm": ours, "rbms": rivals[rate]}.items():
        own = {"score": model.score(test), **figures(model, train, test)}
        found |= {f"{name} {figure}": value for figure, value in own.items()}
    return found


def sweep_times(seed: int, sequences: list[str], chains: int) -> dict[str, float]:
    """Through each library's public call, taking turns."""
    ours = RBM(HIDDEN, n_iter=20, random_state=seed, device="cpu").fit(sequences)
    theirs, start = interop.to_rbms(ours), sequences[:chains]
    state = theirs.init_chains(chains, start_v=torch.from_numpy(ours._schema.encode(start)))
    calls = {"fastrbm": lambda: ours.gibbs(start, 100), "rbms": lambda: theirs.sample_state(chains=state, n_steps=100)}

    def seconds(call: Callable[[], object]) -> float:
        start = time.process_time()
        call()
        return (time.process_time() - start) / 100

    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(4)]
    return {name: float(np.median([times[name] for times in rounds[1:]])) for name in calls}


if __name__ == "__main__":
    study = Study("proteins", __doc__)
    warnings.simplefilter("ignore")
    raw = study.options.data / "raw"
    ww = sorted(set(read_records(raw / "WW_domain_MSA.fasta").data))
    lattice = read_records(raw / "Lattice_Proteins_MSA.fasta").data
    folding = dict(zip(lattice, np.loadtxt(raw / "Lattice_Proteins_pnat.txt"), strict=True))

    def ranking(model: RBM, train: list[str], test: list[str]) -> dict[str, float]:
        return {"ranking": float(spearmanr(-model.free_energy(test), [folding[sequence] for sequence in test])[0])}

    for chains in (128, 2000):
        study.run(f"sweep, {chains} chains", 0, sweep_times, ww, chains)
    study.run("WW", 0, family, ww, lambda model, train, test: correlations(model, train), RIVALS_RATES)
    study.run("lattice", 0, family, list(folding), ranking, RIVALS_RATES[1:])
