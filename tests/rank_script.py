"""One rank of test_processes.py's jobs: python rank_script.py JOB FOLDER, with torchrun's variables set."""

import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM
from fastrbm.training import loop

DATA = np.random.default_rng(0).random((101, 13)).astype(np.float32) ** 3
SHORT = {"n_iter": 3, "batch_size": 20, "random_state": 0, "device": "cpu"}
SHARED = {
    "stable": ReluRBM(7, **SHORT),
    "fewer rows than ranks": ReluRBM(7, **{**SHORT, "batch_size": 2, "n_iter": 1}),
    "published": ReluRBM(7, rule="published", negative_slope=0.3, **SHORT),
    "layer": ReluLayer(**SHORT),
    "bernoulli": BernoulliRBM(7, n_chains=40, beta=0.5, l1=1e-3, validation_fraction=0.1, **SHORT),
    "few tempered chains": BernoulliRBM(7, n_chains=19, n_temperatures=3, gibbs_steps=1, **SHORT),
    "stack": DeepBeliefNetwork([7, 3], **SHORT),
}
# With the whole data as one batch, the joined batch is known however the rows are shared out.
WHOLE = {**SHORT, "batch_size": 101, "n_iter": 5}
SHARDED = {"uneven relu": ReluRBM(7, **WHOLE), "uneven bernoulli": BernoulliRBM(7, n_chains=40, **WHOLE)}
BOUNDS = {2: [0, 80, 101], 3: [0, 1, 90, 101]}


def distributed(model):
    return clone(model).set_params(distributed=True)


def main(job, folder):
    warnings.simplefilter("ignore")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    shard = DATA[BOUNDS[size][rank] : BOUNDS[size][rank + 1]].copy()
    patch = pytest.MonkeyPatch()
    if job == "compare":
        choices = spy_on_routes(patch)
        for name, model in SHARED.items():
            distributed(model).fit(DATA, DATA[:, :2]).save(f"{folder}/{name} {rank}")
        for name, model in SHARDED.items():
            distributed(model).fit(shard).save(f"{folder}/{name} {rank}")
        distributed(SHARED["stable"]).set_params(batch_size=1).fit(shard).save(f"{folder}/small batches {rank}")
        # Column 0 is constant on all ranks and column 1 only on each. One rank has a negative value.
        shard[:, 0], shard[:, 1], shard[0, 2] = 5, rank, -rank
        distributed(SHARED["stable"]).fit(shard).save(f"{folder}/summarised {rank}")
        collective = [repr(choice.job) for choice in choices if choice.gather is not None]
        Path(folder, f"jobs {rank}").write_text("\n".join(collective))
        return
    if job == "bad data":
        shard[0, 0] = np.inf if rank else 0
    calls = iter(range(10**9))

    def interrupt(_job, _arguments):
        if rank == 1 and next(calls) == 7:
            os.kill(os.getpid(), signal.SIGKILL if job == "dies" else signal.SIGTERM)

    spy_on_routes(patch, interrupt)
    loop.steps_between_waits = lambda *_: 4
    rows = DATA if job == "stops" else shard
    distributed(SHARED["bernoulli"]).set_params(n_iter=6).fit(rows, checkpoint=f"{folder}/checkpoint")


if __name__ == "__main__":
    main(*sys.argv[1:])
