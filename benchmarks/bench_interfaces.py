"""Whole calls through each interface, at a small, a usual and ten times the usual size."""

import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest
import scipy.sparse
import sklearn.neural_network
import torch
from torch.utils.data import DataLoader, TensorDataset

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluRBM, load, nn, ops
from fastrbm.files import read_table, write_table
from fastrbm_kernels.baseline.entries import binary_rows, starting_model

VISIBLE, HIDDEN, BATCH = 805, 300, 250  # none of which the code was tuned on
INTERFACES = ("bare operator", "tensor", "NumPy", "JAX", "CuPy", "sparse", "memory map", "HDF5", "DataLoader")


@pytest.fixture(scope="module", params=["small", "usual", "ten times"])
def rows(request: pytest.FixtureRequest, device: torch.device, quick: bool) -> torch.Tensor:
    if quick and request.param != "usual":
        pytest.skip("quick")
    usual = 60_000 if device.type == "cuda" else 5_000
    return binary_rows({"small": 500, "usual": usual, "ten times": 10 * usual}[request.param], VISIBLE).byte()


def _size(rows: torch.Tensor) -> str:
    return f"{len(rows):,} rows"


def _as(interface: str, rows: torch.Tensor, device: torch.device, folder: Path) -> Any:
    if interface in ("JAX", "CuPy"):
        library = pytest.importorskip({"JAX": "jax.numpy", "CuPy": "cupy"}[interface])
        if interface == "JAX" and device.type == "cuda" and pytest.importorskip("jax").default_backend() != "gpu":
            pytest.skip("this JAX has no GPU support")
        return library.from_dlpack(rows.to(device))
    if interface == "memory map":
        np.save(folder / "rows.npy", rows.numpy())
        return np.load(folder / "rows.npy", mmap_mode="r")
    if interface == "HDF5":
        return h5py.File(folder / "rows.h5", "w").create_dataset("rows", data=rows.numpy())
    return {
        "NumPy": rows.numpy,
        "sparse": lambda: scipy.sparse.csr_array(rows.numpy()),
        "DataLoader": lambda: DataLoader(TensorDataset(rows), 256),
    }.get(interface, lambda: rows.to(device))()


@pytest.mark.parametrize("interface", INTERFACES)
def bench_relu_fit(interface: str, rows: torch.Tensor, device: torch.device, timer: Any, tmp_path: Path) -> None:
    data, model = (
        _as(interface, rows, device, tmp_path),
        ReluRBM(HIDDEN, n_iter=2, batch_size=BATCH, device=str(device)),
    )
    if interface == "bare operator":
        state = ops.adaptive_state(starting_model(VISIBLE, HIDDEN, device), data.float().mean(0))
        order, ones = (
            torch.randperm(2 * len(rows), device=device) // 2,
            torch.ones(2 * len(rows) // BATCH, device=device),
        )
        errors = ops.adaptive_steps(data, order, ones, state)[1][:, 0]
        assert errors[-1] < errors[0]
        timer(
            "ReLU fit, 2 epochs", _size(rows), interface, lambda: ops.adaptive_steps(data, order, ones, state), rounds=3
        )
    else:
        assert -model.fit(data).score(rows[:500]) < rows.float().var(0).mean()
        timer("ReLU fit, 2 epochs", _size(rows), interface, lambda: model.fit(data), rounds=3)


@pytest.mark.parametrize("name", ["fastrbm", "fastrbm, validated", "scikit-learn, float32", "scikit-learn, as given"])
def bench_pcd_epoch(name: str, rows: torch.Tensor, device: torch.device, timer: Any) -> None:
    """The same PCD-1 epoch from uint8 rows, which scikit-learn turns into float64."""
    if device.type == "cuda" and "scikit" in name and len(rows) > 60_000:
        pytest.skip("too slow to be worth the wait")
    settings, data = {"batch_size": BATCH, "n_iter": 1, "learning_rate": 0.05}, rows.numpy()
    options = {"validation": data[: len(data) // 6]} if "validated" in name else {}
    if "scikit" in name:
        model, data = (
            sklearn.neural_network.BernoulliRBM(HIDDEN, **settings),
            data.astype("f4" if "32" in name else "u1"),
        )
    else:
        model = BernoulliRBM(HIDDEN, n_chains=BATCH, gibbs_steps=1, device=str(device), **settings)
    score = model.fit(data, **options).score_samples(data[:500]).mean()
    assert score > VISIBLE * math.log(0.5) or ("scikit" in name and np.isfinite(score))  # its one epoch can end worse
    timer("PCD-1 fit, 1 epoch", _size(rows), name, lambda: model.fit(data, **options), rounds=3)


@pytest.fixture(scope="module")
def trained(device: torch.device) -> BernoulliRBM:
    return BernoulliRBM(HIDDEN, n_iter=3, random_state=0, device=str(device)).fit(binary_rows(2000, VISIBLE))


@pytest.mark.parametrize("name", ["bare operator", "JAX operator", "CuPy operator", "nn module", "gibbs", "sample"])
def bench_sweeps(
    name: str, rows: torch.Tensor, trained: BernoulliRBM, device: torch.device, timer: Any, tmp_path: Path
) -> None:
    sweeps, start = 200 if device.type == "cuda" else 20, rows[: len(rows) // 10].to(device)
    kind = name.split()[0] if name[0].isupper() else "tensor"
    visible, hidden = (_as(kind, t.clone(), device, tmp_path) for t in (start, start.new_zeros(len(start), HIDDEN)))
    model, rng = (
        [_as(kind, p.clone(), device, tmp_path) for p in trained._placed().parameters],
        ops.random_state(0, device),
    )
    module = nn.BernoulliRBM.from_estimator(trained, len(start), sweeps)
    call = {
        "nn module": module.advance,
        "gibbs": lambda: trained.gibbs(start, sweeps),
        "sample": lambda: trained.sample(len(start), n_steps=sweeps),
    }.get(name, lambda: ops.gibbs_sweeps(visible, hidden, model, rng, sweeps).visible)
    assert float(torch.from_dlpack(call()).float().mean()) == pytest.approx(float(rows.float().mean()), abs=0.05)
    timer(f"{sweeps} sweeps", f"{len(start):,} chains", name, call, rounds=3)


@pytest.mark.parametrize("method", ["transform", "free_energy", "score_samples"])
def bench_methods(method: str, rows: torch.Tensor, trained: BernoulliRBM, timer: Any) -> None:
    assert np.isfinite(getattr(trained, method)(rows.numpy()[:500])).all()
    timer("methods and files", _size(rows), method, lambda: getattr(trained, method)(rows.numpy()), rounds=3)


@pytest.mark.parametrize("name", ["read CSV", "train command"])
def bench_files(name: str, rows: torch.Tensor, device: torch.device, timer: Any, tmp_path: Path) -> None:
    write_table(tmp_path / "rows.csv", rows.numpy())
    assert np.array_equal(read_table(tmp_path / "rows.csv").values, rows)
    options = f"--model relu --hidden {HIDDEN} --epochs 2 --batch-size {BATCH} --device {device} --force --quiet"
    command = [
        sys.executable,
        "-m",
        "fastrbm",
        "train",
        tmp_path / "rows.csv",
        "-o",
        tmp_path / "model",
        *options.split(),
    ]
    calls = {
        "read CSV": lambda: read_table(tmp_path / "rows.csv"),
        "train command": lambda: subprocess.check_output(command),
    }
    timer("methods and files", _size(rows), name, calls[name], rounds=2)


@pytest.mark.parametrize("name", ["save", "load"])
@pytest.mark.parametrize("hidden", [300, 3000, 30000])
def bench_model_files(name: str, hidden: int, timer: Any, tmp_path: Path) -> None:
    model, path = (
        ReluRBM.from_parameters(*starting_model(VISIBLE, hidden, torch.device("cpu"))),
        tmp_path / "model",
    )
    model.save(path)
    assert np.array_equal(load(path).components_, model.components_)
    timer(
        "model files",
        f"{VISIBLE} × {hidden:,}",
        name,
        lambda: model.save(path) if name == "save" else load(path),
        rounds=3,
    )


def bench_stack(device: torch.device, timer: Any) -> None:
    count, epochs = (60_000, 10) if device.type == "cuda" else (6_000, 1)
    data = binary_rows(count, 784, device)
    stack = DeepBeliefNetwork([1000, 500, 250, 30], n_iter=epochs, batch_size=128, device=str(device))
    assert -stack.fit(data).score(data[:1000]) < data.var(0).mean()
    timer("pretraining 784-1000-500-250-30", f"{count:,} rows × {epochs}", "fastrbm", lambda: stack.fit(data), rounds=2)


def bench_help(timer: Any) -> None:
    command = [sys.executable, "-m", "fastrbm", "--help"]
    assert b"train" in subprocess.check_output(command)
    timer("fastrbm --help", "a new process", "fastrbm", lambda: subprocess.check_output(command))
