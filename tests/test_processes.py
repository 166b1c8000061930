"""Real processes: gloo ranks against one process, dead ranks, and kill-and-resume."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import rank_script
from rank_script import DATA, SHARDED, SHARED
from sklearn.base import clone

from fastrbm import load

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")


def run_ranks(job, size, folder):
    """Without torchrun, which would end the survivors itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(size)}
    command = [sys.executable, rank_script.__file__, job, folder]
    ranks = [
        subprocess.Popen(command, env={**os.environ, **meeting, "RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in range(size)
    ]
    try:
        return [(rank.communicate(timeout=240)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def outputs(model):
    return model.predict(DATA) if hasattr(model, "predict") else model.transform(DATA)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_the_result_of_one_process(size, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={size}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *meeting, rank_script.__file__, "compare", tmp_path], check=True, timeout=400)
    (jobs,) = {(tmp_path / f"jobs {rank}").read_text() for rank in range(size)}
    assert jobs.count("distributed=True") == len(SHARED) + len(SHARDED) + 3  # a stack's second layer, and two more fits
    assert jobs.count("tempered=True") == 1
    summarised = load(tmp_path / "summarised 0", "cpu")
    assert summarised.diagnostics_["constant_features"] == [0] and summarised.visible_activation_ == "linear"
    for name, model in {**SHARED, **SHARDED, "small batches": None}.items():
        first, *others = (load(tmp_path / f"{name} {rank}", "cpu") for rank in range(size))
        assert all(np.array_equal(outputs(first), outputs(other)) for other in others), name
        if model is None:
            assert -first.score(DATA) < 0.7 * DATA.var(0).mean()
            continue
        alone = clone(model).fit(DATA, DATA[:, :2])
        np.testing.assert_allclose(outputs(first), outputs(alone), atol=2e-5, err_msg=name)
        assert first.history_["error"] == pytest.approx(alone.history_["error"], rel=1e-4)
        assert np.array_equal(getattr(first, "h_samples_", 0), getattr(alone, "h_samples_", 0))


def test_a_dead_rank_ends_the_job_with_an_error(tmp_path):
    (message, survivor), (_, victim) = run_ranks("dies", 2, tmp_path)
    assert (survivor, victim) == (1, -signal.SIGKILL) and "Error" in message


def test_bad_data_on_one_rank_stops_all(tmp_path):
    assert all(code == 1 and "contains infinity" in message for message, code in run_ranks("bad data", 2, tmp_path))


def test_a_signal_to_one_rank_stops_all_with_a_whole_checkpoint(tmp_path):
    assert [code for _, code in run_ranks("stops", 2, tmp_path)] == [128 + signal.SIGTERM] * 2
    stopped = load(tmp_path / "checkpoint", "cpu").set_params(distributed=False)
    assert stopped.n_iter_ < 6
    alone = clone(SHARED["bernoulli"]).set_params(n_iter=6).fit(DATA)
    np.testing.assert_allclose(stopped.resume(DATA).components_, alone.components_, atol=2e-5)


def test_kill_and_resume_from_the_command_line(tmp_path):
    np.save(tmp_path / "rows.npy", DATA)
    path = tmp_path / "model.safetensors"
    train = [sys.executable, "-m", "fastrbm", "train", tmp_path / "rows.npy", "--quiet"]
    settings = ["--hidden", "7", "--epochs", "1500", "--seed", "0"]
    process = subprocess.Popen([*train, *settings, "-o", path, "--checkpoint-seconds", "0"])
    deadline = time.monotonic() + 200
    while not path.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL and load(path).n_iter_ < 1500
    subprocess.run([*train, "-o", path, "--resume"], check=True, timeout=200)
    subprocess.run([*train, *settings, "-o", tmp_path / "unbroken.safetensors"], check=True, timeout=200)
    np.testing.assert_array_equal(load(path).components_, load(tmp_path / "unbroken.safetensors").components_)
