"""Memory, streaming, start-up, host time, and the time to a given likelihood."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from benchmarks.contestants import require_rbms
from benchmarks.studies.peers import with_rbms
from fastrbm import BernoulliRBM, ReluRBM, ops
from fastrbm.data import feed
from fastrbm_kernels.baseline.entries import binary_rows, starting_model

# A fit in a process of its own, with a thread that watches its memory, leaving out pages of the mapped file.
_FIT = """
import json, sys, threading, time, numpy, psutil, fastrbm
rows, peak, process = numpy.load(sys.argv[1], mmap_mode="r"), [0], psutil.Process()
def watch():
    while True:
        memory = process.memory_info()
        peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.02)
threading.Thread(target=watch, daemon=True).start()
model, seconds = fastrbm.ReluRBM(64, n_iter=int(sys.argv[4]), batch_size=256, device=sys.argv[2]), []
for _ in range(int(sys.argv[3])):
    start = time.perf_counter()
    model.fit(rows)
    seconds.append(time.perf_counter() - start)
print(json.dumps({"seconds": seconds, "megabytes": peak[0] / 1e6, "error": -model.score(rows[:1000])}))
"""


def _fit_elsewhere(
    folder: Path, count: int, device: torch.device, fits: int = 1, epochs: int = 1, **variables: str
) -> dict[str, Any]:
    block = binary_rows(min(count, 6000), 784).numpy()
    file = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (count, 784))
    for start in range(0, count, len(block)):
        file[start : start + len(block)] = block[: count - start]
    file.flush()
    command = [sys.executable, "-c", _FIT, str(folder / "rows.npy"), str(device), str(fits), str(epochs)]
    result = json.loads(subprocess.check_output(command, env={**os.environ, **variables}))
    (folder / "rows.npy").unlink()
    assert result["error"] < block.var(0).mean()
    return result


@pytest.fixture
def gpu(device: torch.device) -> torch.device:
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.mark.parametrize("count", [60_000, 600_000])
def bench_memory_map(count: int, device: torch.device, quick: bool, note: Any, tmp_path: Path) -> None:
    if quick:
        pytest.skip("quick")
    result = _fit_elsewhere(tmp_path, count, device, fits=2 if device.type == "cuda" else 1)
    note("memory map", f"{count:,} rows", "one epoch", median=round(result["seconds"][-1], 3))
    note("memory map", f"{count:,} rows", "own memory", value=f"{result['megabytes']:.0f} MB")


def bench_first_fit(gpu: torch.device, note: Any, tmp_path: Path) -> None:
    """The fit is long enough to get a trial."""
    names = ("FASTRBM_CACHE", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    caches = {name: str(tmp_path / name) for name in names}
    for cache in ("empty cache", "filled cache"):
        first, second = _fit_elsewhere(tmp_path, 6000, gpu, 2, epochs=400, **caches)["seconds"]
        note("extra time of a first fit", "784 × 64", cache, median=round(first - second, 3))


@pytest.mark.parametrize("name", ["resident", "streamed", "host link"])
def bench_streaming(name: str, gpu: torch.device, timer: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    rows, model = binary_rows(300_000, 784), ReluRBM(500, n_iter=5, batch_size=1024, device=str(gpu))
    rows = {"resident": lambda: rows.to(gpu), "host link": rows.pin_memory}.get(name, lambda: rows)()
    if name == "streamed":
        monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    assert -model.fit(rows).score(rows[:1000]) < rows.var(0).mean()
    copies = lambda: [rows.to(gpu, non_blocking=True).shape for _ in range(5)]  # noqa: E731
    timer("five epochs", "300,000 rows", name, copies if name == "host link" else lambda: model.fit(rows), rounds=3)


@pytest.mark.parametrize("kind", [ReluRBM, BernoulliRBM])
def bench_gpu_memory(kind: Any, gpu: torch.device, note: Any) -> None:
    rows = binary_rows(2048, 4096, gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    assert np.isfinite(kind(4096, n_iter=2, batch_size=128, device=str(gpu)).fit(rows).components_).all()
    ratio = (torch.cuda.max_memory_allocated(gpu) - before) / (4 * 4096**2)
    note("GPU memory beside the data", "4096 × 4096", kind.__name__, value=f"{ratio:.1f} × W")


def bench_host_time(gpu: torch.device, note: Any) -> None:
    visible, model = binary_rows(32, 256, gpu).bool(), starting_model(256, 128, gpu)
    arguments, seconds = (visible, visible[:, :128].clone(), model, ops.random_state(0, gpu)), []
    for _ in range(300):
        torch.cuda.synchronize()
        start = time.perf_counter()
        ops.gibbs_sweeps(*arguments)
        seconds.append(time.perf_counter() - start)
    assert int(arguments[3][1]) == 600
    note("host time of a warm call", "32 × 256 × 128", "gibbs_sweeps", median=float(np.median(seconds)))


TARGET = -146.0


@pytest.mark.parametrize("rate", [None, 0.05, 0.2])
def bench_time_to_likelihood(rate: float | None, device: torch.device, note: Any, pytestconfig: pytest.Config) -> None:
    """The first of ever longer runs whose exact test log-likelihood, with 16 hidden units, passes the target."""
    if pytestconfig.getoption("data") is None:
        pytest.skip("needs --data")
    arrays = np.load(pytestconfig.getoption("data") / "mnist_binarized.npz")
    train = torch.tensor(arrays["train"], dtype=torch.float32, device=device)
    if rate is not None:
        require_rbms()
    name = "fastrbm" if rate is None else f"rbms, rate {rate}"
    BernoulliRBM(16, n_iter=1, device=str(device)).fit(train[:1000])  # compiles
    for epochs in (1, 2, 3, 4, 6, 8):
        start = time.perf_counter()
        ours = BernoulliRBM(16, n_iter=epochs, random_state=0, device=str(device))
        model = ours.fit(train) if rate is None else with_rbms(train, 16, epochs * 391, rate, seed=0)
        seconds = time.perf_counter() - start
        if model.score(arrays["test"]) > TARGET:
            return note(f"time to {TARGET:g} nats", "MNIST, 16 hidden", name, median=round(seconds, 3), epochs=epochs)
    return note(f"time to {TARGET:g} nats", "MNIST, 16 hidden", name, value=f"not in {seconds:.0f} s")
