"""The CPU's goals, through the public API, on one thread and on two. They need --data and --release=."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import scipy.io
import sklearn.neural_network
import torch
from threadpoolctl import threadpool_limits

from benchmarks import contestants
from benchmarks.studies.mode_cases import CASES
from fastrbm import BernoulliRBM, interop
from fastrbm_kernels.baseline.entries import starting_model


@pytest.fixture(scope="module")
def folder(device: torch.device, pytestconfig: pytest.Config) -> Path:
    if device.type != "cpu" or None in map(pytestconfig.getoption, ("data", "release")):
        pytest.skip("needs a CPU, --data and --release")
    return pytestconfig.getoption("data").resolve()


@pytest.fixture(scope="module")
def mnist(folder: Path) -> np.ndarray:
    return (np.load(folder / "mnist.npz")["train"] > 127).astype(np.float32)


@pytest.fixture(params=[1, 2])
def threads(request: pytest.FixtureRequest) -> Iterator[int]:
    before = torch.get_num_threads()
    with threadpool_limits(request.param):
        torch.set_num_threads(request.param)
        yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def race(threads: int, note: Any) -> Callable[..., None]:
    """Times fastrbm and a rival in turns, after a call of each to warm them."""

    def run(work: str, rival: str, ours: Callable[[], Any], theirs: Callable[[], Any], per: int = 1) -> None:
        def seconds(call: Callable[[], Any]) -> float:
            time.sleep(0.15)  # the other's threads spin for a while
            start = time.perf_counter()
            call()
            return (time.perf_counter() - start) / per

        own, others = np.median([[seconds(ours), seconds(theirs)] for _ in range(4)][1:], axis=0).tolist()
        note("goals", work, rival, threads=threads, ours=float(f"{own:.4g}"), theirs=float(f"{others:.4g}"))

    return run


@pytest.mark.parametrize(("batch", "visible", "hidden"), [(128, 784, 500), (10, 784, 256), (128, 805, 300)])
def bench_epoch(batch: int, visible: int, hidden: int, mnist: np.ndarray, race: Any) -> None:
    random, name, rows = np.random.default_rng(0), "MNIST", mnist[: 2000 * batch]
    if visible != 784:
        name, rows = "half on", (random.random((20, visible)) < 0.5)[random.integers(20, size=40_000)].astype("f4")
    settings = {"batch_size": batch, "n_iter": 1, "learning_rate": 0.05, "random_state": 0}
    ours = BernoulliRBM(hidden, n_chains=batch, device="cpu", **settings)
    theirs = sklearn.neural_network.BernoulliRBM(hidden, **settings)
    work = f"PCD-1 epoch, {name}, {batch} × {visible} × {hidden}"
    race(work, "scikit-learn", lambda: ours.fit(rows), lambda: theirs.fit(rows))
    assert ours.score_samples(rows[:500]).mean() > 0.25 * visible * np.log(0.5)


def bench_cd25_sweeps(folder: Path, mnist: np.ndarray, race: Any) -> None:
    file, sweeps = scipy.io.loadmat(folder / "mnistvh_CD25.mat"), 200
    ours = BernoulliRBM.from_parameters(file["vishid"], file["visbiases"][0], file["hidbiases"][0], device="cpu")
    theirs = interop.to_sklearn(ours)
    for name in ("components_", "intercept_visible_", "intercept_hidden_"):
        setattr(theirs, name, getattr(theirs, name).astype(np.float32))

    def their_sweeps() -> np.ndarray:
        states = mnist[:128]
        for _ in range(sweeps):
            states = theirs.gibbs(states.astype(np.float32))
        return states

    assert ours.gibbs(mnist[:128], sweeps).mean() == pytest.approx(their_sweeps().mean(), abs=0.015)
    race("sweep, 128 × 784 × 500", "scikit-learn", lambda: ours.gibbs(mnist[:128], sweeps), their_sweeps, per=sweeps)


@pytest.mark.parametrize(("rows", "steps"), [(1, 500), (128, 50), (1024, 8)])
def bench_relu_steps(rows: int, steps: int, mnist: np.ndarray, race: Any) -> None:
    batch, cpu = torch.from_numpy(mnist[:rows]), torch.device("cpu")
    ours, theirs = (
        make("ReLU step", batch, starting_model(784, 500, cpu), steps)
        for make in (contestants.fastrbm, contestants.compiled)
    )
    race(f"ReLU step, {rows} × 784 × 500", "torch.compile", ours.run, theirs.run, per=steps)
    assert ours.result()[0].isfinite().all()


@pytest.mark.parametrize(("hidden", "epochs"), [(14, 300), (256, 150)])
def bench_cost_of_modes(hidden: int, epochs: int, folder: Path, race: Any, threads: int) -> None:
    """Jumps, the start, settling and balancing together."""
    rows = CASES["four clusters"](np.random.default_rng(0))[0][:4000]
    settings = {"n_iter": epochs, "validation_fraction": 0, "random_state": 0, "device": "cpu"}
    ours, plain = (BernoulliRBM(hidden, jumps=jumps, **settings) for jumps in (True, False))
    race(f"default fit, 150 × {hidden}", "`jumps=False`", lambda: ours.fit(rows), lambda: plain.fit(rows))


# Each prints its result, and the seconds of a first and of a later call.
_IN_A_PROCESS = """
import json, sys, time, numpy, scipy.io, fastrbm
from fastrbm import BernoulliRBM, ReluRBM
arrays, cd25 = numpy.load(sys.argv[1] + "/mushrooms.npz"), scipy.io.loadmat(sys.argv[1] + "/mnistvh_CD25.mat")
train, parameters, seconds = arrays["train"], (cd25["vishid"], cd25["visbiases"][0], cd25["hidbiases"][0]), []
for _ in range({calls}):
    start = time.perf_counter()
    made = {call}
    seconds.append(time.perf_counter() - start)
print(json.dumps([{result}, seconds[0], seconds[-1]]))
"""


def _in_a_process(folder: Path, call: str, result: str, calls: int, cwd: Path | None = None, **variables: str) -> Any:
    command = [sys.executable, "-c", _IN_A_PROCESS.format(call=call, result=result, calls=calls), str(folder)]
    return json.loads(subprocess.check_output(command, cwd=cwd, env={**os.environ, **variables}))


_AGAINST_THE_RELEASE = {
    "default fit, mushrooms, 23 hidden": ("BernoulliRBM(23, random_state=0).fit(train)", "made.score(arrays['test'])"),
    "log Z of the CD-25 model": (
        "BernoulliRBM.from_parameters(*parameters, random_state=0).log_partition()",
        "made.lower - made.upper",
    ),
}


@pytest.mark.parametrize("work", _AGAINST_THE_RELEASE)
def bench_against_the_release(work: str, folder: Path, threads: int, note: Any, pytestconfig: pytest.Config) -> None:
    """The likelihood must be as high, and the interval as narrow."""
    release = pytestconfig.getoption("release").resolve()
    arguments, count = (folder, *_AGAINST_THE_RELEASE[work]), {"OMP_NUM_THREADS": str(threads)}
    own, _, ours = _in_a_process(*arguments, calls=2, **count)
    earlier, _, theirs = _in_a_process(*arguments, calls=1, cwd=release, PYTHONPATH=str(release / "kernels"), **count)
    assert own > earlier - 0.3
    results = {"our_result": round(own, 2), "their_result": round(earlier, 2)}
    note("goals", work, "0.1.0", threads=threads, ours=round(ours, 3), theirs=round(theirs, 3), **results)


@pytest.mark.parametrize("kind", ["BernoulliRBM", "ReluRBM"])
def bench_compiling(kind: str, folder: Path, note: Any, tmp_path: Path) -> None:
    for cache in ("empty cache", "filled cache"):
        call = f"{kind}(23, n_iter=10).fit(train)"
        route, first, later = _in_a_process(folder, call, "made.route_", calls=2, FASTRBM_CACHE=str(tmp_path))
        assert route == "cpu"
        note("extra time of a first fit", kind, cache, median=round(first - later, 2))
