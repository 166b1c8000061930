"""Model files, checkpoints, signals and exact resume."""

import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, load
from fastrbm.storage import layout
from fastrbm.training import loop
from fastrbm_kernels.job import SWEEPS

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
DATA = (np.random.default_rng(0).random((90, 20)) < 0.5).astype(np.float32)
SHORT = {"n_iter": 4, "batch_size": 16, "random_state": 0}
MODELS = {
    "relu": ReluRBM(6, **SHORT),
    "unseeded generator": ReluRBM(6, **{**SHORT, "random_state": np.random.RandomState(0)}),
    "layer": ReluLayer(**SHORT),
    "bernoulli": BernoulliRBM(6, beta=lambda done: 1 - done**2, l1=1e-3, **SHORT),
    "tempered": BernoulliRBM(6, n_temperatures=3, validation_fraction=0.2, **SHORT),
    "stops early": BernoulliRBM(16, random_state=0),
    "stack": DeepBeliefNetwork([BernoulliRBM(8, beta=0.5), 5, 3], **SHORT),
}


def outputs(model):
    return (model.predict if isinstance(model, ReluLayer) else model.transform)(DATA)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_or_pickled_model_is_the_same_model(name, tmp_path):
    model = clone(MODELS[name]).fit(DATA, DATA[:, :3])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    for copy in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert type(copy) is type(model) and copy.history_ == model.history_
        np.testing.assert_array_equal(outputs(copy), outputs(model))
    np.testing.assert_array_equal(*(outputs(m.partial_fit(DATA, DATA[:, :3])) for m in (loaded, model)))
    assert os.listdir(tmp_path) == ["model"]


def test_column_names_and_numpy_settings_survive(tmp_path):
    frame = pd.DataFrame(DATA, columns=[f'"é {index}' for index in range(20)])
    ReluRBM(np.int64(3), n_iter=1).fit(frame).save(tmp_path / "model")
    assert list(load(tmp_path / "model").feature_names_in_) == list(frame.columns)


def signal_at(monkeypatch, number, call):
    """Raises the signal during the given launch of training steps."""
    calls = iter(range(1, 10**9))

    def before(job, arguments):
        if job.operation != SWEEPS and next(calls) == call:
            signal.raise_signal(number)

    spy_on_routes(monkeypatch, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("name", MODELS)
def test_a_stopped_run_is_usable_and_resumes_bit_for_bit(name, number, tmp_path, monkeypatch):
    unbroken = clone(MODELS[name]).fit(DATA, DATA[:, :3])
    monkeypatch.setattr(loop, "steps_between_waits", lambda *_: 5)  # so that it stops in mid-epoch
    signal_at(monkeypatch, number, {"stack": 12, "stops early": 40}.get(name, 3))
    model, path = clone(MODELS[name]), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        model.fit(DATA, DATA[:, :3], checkpoint=path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    np.testing.assert_array_equal(outputs(load(path)), outputs(model))
    assert len(model.history_.get("error", [])) < len(unbroken.history_["error"])
    for resumed in (load(path).resume(DATA, DATA[:, :3]), model.resume(DATA, DATA[:, :3])):
        np.testing.assert_array_equal(outputs(resumed), outputs(unbroken))
        assert resumed.history_["step_size"] == pytest.approx(unbroken.history_["step_size"], rel=1e-12)


def test_resume_refuses_other_data():
    model = clone(MODELS["relu"]).fit(DATA)
    for other in (DATA[::-1], DATA[:-1], DATA * 2):
        with pytest.raises(ValueError, match="not the data"):
            model.resume(other)


@pytest.mark.parametrize("estimator", [ReluRBM, BernoulliRBM])
def test_the_seed_seeds_everything(estimator):
    first, again, other = (estimator(6, n_iter=2, random_state=seed).fit(DATA).components_ for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_full_disk_leaves_the_previous_file_whole(tmp_path, monkeypatch):
    model = clone(MODELS["relu"]).fit(DATA)
    model.save(tmp_path / "model")
    before = (tmp_path / "model").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        model.partial_fit(DATA).save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == before and os.listdir(tmp_path) == ["model"]


def test_an_unwritable_checkpoint_is_refused_before_training(tmp_path):
    model = clone(MODELS["relu"])
    with pytest.raises(OSError, match="Cannot write"):
        model.fit(DATA, checkpoint=tmp_path / "missing" / "model")
    assert not model.__sklearn_is_fitted__()


def test_damaged_foreign_and_newer_files_get_clear_errors(tmp_path, monkeypatch):
    model, path = clone(MODELS["bernoulli"]).fit(DATA), tmp_path / "model"
    model.save(path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (len(whole) // 2, len(whole) - 1)]
    for contents in (b"", whole[:-9], pickle.dumps([1]), safetensors.torch.save({}), *flipped):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    with monkeypatch.context() as patch:
        patch.setattr(layout, "VERSION", layout.VERSION + 1)
        model.save(path)
    with pytest.raises(ValueError, match="Upgrade fastrbm"):
        load(path)
