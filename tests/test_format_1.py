"""Files that release 0.1.0 wrote open whole, give the outputs that they gave then, and finish their fits.

The files in format_1/ and their expected outputs come from commit 5ce750a. Never write them again.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from fastrbm import BernoulliRBM, ReluLayer, load
from fastrbm.cli import main
from fastrbm_kernels import reference, select
from fastrbm_kernels.reference.random import PhiloxStream

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
FOLDER = Path(__file__).with_name("format_1")
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
DATA = (np.random.default_rng(0).random((90, 20)) < 0.5).astype(np.float32)
FRAME = pd.DataFrame(DATA).add_prefix("é ")
ROWS_KEPT = 12

INTERRUPTED = [
    *("relu", "relu_best", "relu_published", "layer", "layer_best"),
    *("bernoulli", "bernoulli_best", "bernoulli_ladder", "bernoulli_schedule", "stack", "stack_first_layer"),
]
AT_REST = ["named_and_sampled", "stream", "imported", "preprocessing"]


def path_of(name):
    return FOLDER / f"{name}.safetensors"


def rows_for(model):
    return FRAME if hasattr(model, "feature_names_in_") else DATA


def outputs(model):
    return (model.predict if isinstance(model, ReluLayer) else model.transform)(rows_for(model))[:ROWS_KEPT]


def contents(path):
    tensors = safetensors.torch.load_file(path)
    return json.loads(tensors.pop("description").numpy().tobytes()), tensors


def without_new_settings(value):
    if isinstance(value, dict):
        return {key: without_new_settings(item) for key, item in value.items() if (key, item) != ("jumps", "auto")}
    return [without_new_settings(item) for item in value] if isinstance(value, list) else value


def test_every_file_is_tested():
    assert sorted(path.stem for path in FOLDER.glob("*.safetensors")) == sorted(INTERRUPTED + AT_REST)


@pytest.mark.parametrize("name", INTERRUPTED + AT_REST)
def test_a_file_gives_the_outputs_of_its_release(name):
    model = load(path_of(name), "cpu")
    np.testing.assert_allclose(outputs(model), EXPECTED[name], atol=1e-5)
    prefix = f"{name} history "
    history = {key.removeprefix(prefix): values for key, values in EXPECTED.items() if key.startswith(prefix)}
    np.testing.assert_equal(model.history_, {key: values.tolist() for key, values in history.items()})
    if f"{name} chains" in EXPECTED:
        np.testing.assert_array_equal(model.h_samples_, EXPECTED[f"{name} chains"])


@pytest.mark.parametrize("name", INTERRUPTED + AT_REST)
def test_saving_it_again_loses_nothing(name, tmp_path):
    load(path_of(name), "cpu").save(tmp_path / "again")
    (description, tensors), (new_description, new_tensors) = contents(path_of(name)), contents(tmp_path / "again")
    np.testing.assert_equal(without_new_settings(new_description), description)
    torch.testing.assert_close(new_tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_fit_finishes(name):
    model = load(path_of(name), "cpu").resume(DATA, DATA[:, :3])
    assert model.n_iter_ == 4 and not np.array_equal(outputs(model), EXPECTED[name])
    np.testing.assert_allclose(outputs(model), EXPECTED[f"{name} finished"], atol=0.05)


class ReleasedStream(PhiloxStream):
    """The random numbers with which these files' fits were finished."""

    def uniforms(self, chains, units):
        generator = np.random.PCG64DXSM(self.seed)
        generator.advance(self.draw * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)
        self.draw += 1
        noise = generator.random_raw((chains * units + 1) // 2).view(np.int32)[: chains * units]
        return torch.from_numpy(0.5 - noise / 2**32).view(chains, units)


@pytest.fixture
def released_draws(monkeypatch):
    def choose(job, **options):
        stream = {"stream_type": ReleasedStream} if job.chains else {}
        return select.Choice("reference", partial(getattr(reference, job.operation), **stream))

    monkeypatch.setattr(select, "choose", choose)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_without_jumps_it_finishes_as_its_release_finished_it(name, released_draws):
    model = load(path_of(name), "cpu")
    for layer in getattr(model, "_layers", [model]):
        if isinstance(layer, BernoulliRBM):
            layer.set_params(jumps=False)
    model.resume(DATA, DATA[:, :3])
    assert model.n_iter_ == 4
    assert not np.array_equal(EXPECTED[f"{name} finished"], EXPECTED[name])
    np.testing.assert_allclose(outputs(model), EXPECTED[f"{name} finished"], atol=1e-4)


@pytest.mark.parametrize("name", AT_REST)
def test_a_model_at_rest_trains_on(name):
    model = load(path_of(name), "cpu")
    epochs = model.n_iter_
    assert model.partial_fit(rows_for(model)).n_iter_ == epochs + 1
    assert not np.allclose(outputs(model), EXPECTED[name], atol=1e-5)


def test_stored_preprocessing_is_applied_again(tmp_path):
    (FRAME * np.arange(1, 21) + 3).assign(label=np.arange(90) % 3).to_csv(tmp_path / "rows.csv", index=False)
    command = ["transform", path_of("preprocessing"), tmp_path / "rows.csv", "-o", tmp_path / "features.npy"]
    assert main([str(word) for word in command]) == 0
    features = np.load(tmp_path / "features.npy")[:ROWS_KEPT]
    np.testing.assert_allclose(features, EXPECTED["preprocessing command"], atol=1e-5)
