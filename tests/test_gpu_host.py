"""Programs that work on a CPU go on working once device="auto" finds a GPU, or several."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import sklearn
import torch
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, interop, load, nn
from fastrbm.data import feed, shuffle
from fastrbm.runtime.trees import tensors_in

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")]
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

DATA = (np.random.default_rng(0).random((64, 12)) < 0.5).astype(np.float32)
LABELS = np.arange(64) % 3
SHORT = {"n_iter": 2, "batch_size": 16, "random_state": 0}
RBMS = {"relu": ReluRBM(5, **SHORT), "bernoulli": BernoulliRBM(5, **SHORT)}
LAYERS = {**RBMS, "layer": ReluLayer(**SHORT)}
MODELS = {**LAYERS, "stack": DeepBeliefNetwork([BernoulliRBM(6), 3], **SHORT)}


def fitted(name, data=DATA, **settings):
    return clone(MODELS[name]).set_params(**settings).fit(data, DATA[:, :3])


def outputs(model, data=DATA):
    return (model.predict if isinstance(model, ReluLayer) else model.transform)(data)


def devices(model):
    return {str(tensor.device) for layer in getattr(model, "layers_", [model]) for tensor in tensors_in(layer._learner)}


def on_card(index=0):
    return torch.tensor(DATA, device=f"cuda:{index}")


def double(model):
    model.components_ *= 2


def silence_a_unit(model):
    model.components_[1] = 0


def clip(model):
    np.clip(model.components_, -0.05, 0.05, out=model.components_)


def shift_through_a_view(model):
    model.intercept_hidden_[1:][::2].fill(1)


def edit_after_a_use(model):
    weights = model.components_
    outputs(model)
    weights *= 2
    outputs(model)
    weights[0] = 0


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("edit", [double, silence_a_unit, clip, shift_through_a_view, edit_after_a_use])
@pytest.mark.parametrize("name", LAYERS)
def test_an_edit_in_place_does_what_it_does_on_a_cpu(name, edit, loaded, tmp_path):
    model = fitted(name)
    model.save(tmp_path / "model")
    twin = load(tmp_path / "model", "cpu")
    model = load(tmp_path / "model") if loaded else model
    before = outputs(twin)
    edit(twin)
    edit(model)
    assert not np.allclose(outputs(twin), before, atol=1e-3)
    np.testing.assert_allclose(outputs(model), outputs(twin), atol=1e-4)
    assert devices(model) == {"cuda:0"}


def test_an_edit_reaches_files_pickles_and_copies(tmp_path):
    model = fitted("bernoulli")
    model.components_[0] = 1
    model.save(tmp_path / "model")
    model.components_[1] = 2
    pickled = pickle.loads(pickle.dumps(model))
    model.components_[2] = 3
    for unit, other in enumerate([load(tmp_path / "model"), pickled, copy.deepcopy(model)]):
        assert (other.components_[unit] == unit + 1).all()


@pytest.mark.parametrize("name", LAYERS)
def test_training_goes_on_from_an_edit_as_from_an_assignment(name):
    edited, assigned, untouched = (fitted(name) for _ in range(3))
    edited.intercept_hidden_[:] = 3
    assigned.intercept_hidden_ = np.full(len(assigned.intercept_hidden_), 3)
    first, second, third = (outputs(model.partial_fit(DATA, DATA[:, :3])) for model in (edited, assigned, untouched))
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, third, atol=1e-2)


@pytest.mark.parametrize("name", RBMS)
def test_an_array_from_before_training_is_a_snapshot_that_refuses_edits(name):
    model, unwatched = fitted(name), fitted(name)
    snapshot = model.components_
    before = snapshot.copy()
    np.testing.assert_array_equal(model.partial_fit(DATA).components_, unwatched.partial_fit(DATA).components_)
    np.testing.assert_array_equal(snapshot, before)
    with pytest.raises(ValueError, match="read-only"):
        snapshot[0] = 0


def test_a_schedule_may_read_the_parameters_without_disturbing_them():
    seen = []

    def rate(done):
        if watched.__sklearn_is_fitted__():
            seen.append(watched.components_)
            outputs(watched)
        return 0.1

    watched = BernoulliRBM(5, learning_rate=rate, **SHORT)
    plain = BernoulliRBM(5, learning_rate=lambda done: 0.1, **SHORT)
    np.testing.assert_array_equal(watched.fit(DATA).components_, plain.fit(DATA).components_)
    assert not np.array_equal(seen[0], seen[-1])


NETWORKS = {
    "to_torch": lambda stack, data: stack.to_torch(),
    "to_autoencoder": lambda stack, data: stack.to_autoencoder(),
    "autoencoder": lambda stack, data: stack.fine_tune_autoencoder(data, n_iter=1),
    "classifier": lambda stack, data: stack.fine_tune_classifier(data, LABELS, n_iter=1),
}


@pytest.mark.parametrize(
    ("device", "data_device", "expected"), [("auto", "cpu", "cpu"), ("auto", "cuda", "cuda"), ("cuda", "cpu", "cuda")]
)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_is_on_a_gpu_only_if_the_program_knows_of_one(network, device, data_device, expected):
    data = torch.tensor(DATA, device=data_device)
    stack = fitted("stack", data, device=device)
    assert NETWORKS[network](stack, data)(data.to(expected)).device.type == expected
    assert devices(stack) == {"cuda:0"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_converted_models_are_where_the_data_were(device):
    data = torch.tensor(DATA, device=device)
    model = fitted("bernoulli", data)
    module = nn.BernoulliRBM.from_estimator(model)
    torch.testing.assert_close(module(data), model.transform(data))
    assert module.advance().device.type == device
    assert {tensor.device.type for tensor in interop._copies(model)} == {device}


def test_the_module_is_built_on_the_default_device():
    on_host = nn.BernoulliRBM(12, 5, seed=0)
    with torch.device("cuda:0"):
        module = nn.BernoulliRBM(12, 5, seed=0)
    for name, tensor in module.state_dict().items():
        assert tensor.is_cuda and torch.equal(tensor.cpu(), on_host.state_dict()[name])
    assert module.loss(on_card()).isfinite()


@pytest.mark.parametrize("name", ["relu", "bernoulli", "stack"])
def test_a_gpu_tensor_can_come_back_as_a_data_frame(name):
    model = fitted(name, on_card())
    expected = model.transform(on_card())
    assert expected.is_cuda
    with sklearn.config_context(transform_output="pandas"):
        by_config = model.transform(on_card())
    for frame in (by_config, model.set_output(transform="pandas").fit_transform(on_card())):
        np.testing.assert_array_equal(frame.to_numpy(), expected.cpu())


def run_python(script, *arguments, **variables):
    command = [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True).stdout


def test_a_pickle_works_on_a_machine_with_no_gpu(tmp_path):
    models = [fitted(name, device=device) for name in ("bernoulli", "stack") for device in ("auto", "cuda")]
    models.append(nn.BernoulliRBM(12, 5, seed=0).cuda().to_estimator())
    models[1].log_partition()
    (tmp_path / "pickle").write_bytes(pickle.dumps((models, DATA)))
    script = """
import pickle, sys
models, data = pickle.load(open(sys.argv[1], "rb"))
print(*(model.score(data) for model in models))
try:
    models[1].fit(data)
except ValueError as error:
    print(error)
"""
    scores, refusal = run_python(script, tmp_path / "pickle", CUDA_VISIBLE_DEVICES="").splitlines()
    assert list(map(float, scores.split())) == pytest.approx([model.score(DATA) for model in models], rel=1e-4)
    assert "device='cuda' was asked for" in refusal


def test_a_model_on_the_cpu_never_starts_cuda():
    script = """
import scipy.sparse, torch
from fastrbm import BernoulliRBM
from fastrbm.data import shuffle
shuffle.WINDOW_VALUES = 100
data = scipy.sparse.random_array((64, 12), density=0.3, format="csr")
BernoulliRBM(5, n_iter=2, device="cpu").fit(data).sample(n_steps=2)
print(torch.cuda.is_initialized())
"""
    assert run_python(script).strip() == "False"


@pytest.mark.parametrize("card", [0, pytest.param(1, marks=two_cards)])
@pytest.mark.parametrize("name", LAYERS)
def test_streaming_gives_the_model_of_resident_data(name, card, monkeypatch):
    resident = fitted(name, device=f"cuda:{card}")
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 400)
    monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    streamed = fitted(name, scipy.sparse.csr_array(DATA.astype(np.float64)), device=f"cuda:{card}")
    np.testing.assert_array_equal(streamed.components_, resident.components_)


@two_cards
@pytest.mark.parametrize("name", MODELS)
def test_auto_follows_the_data_to_their_card_and_stays_there(name):
    model = fitted(name, on_card(1))
    assert devices(model) == {"cuda:1"}
    outputs(model.partial_fit(DATA, DATA[:, :3]))
    assert devices(model) == {"cuda:1"}
    assert outputs(model, on_card(0)).device.index == 0 and devices(model) == {"cuda:0"}
    assert devices(model.partial_fit(on_card(1), DATA[:, :3])) == {"cuda:1"}
    assert devices(fitted(name, on_card(1), device="cuda:0")) == {"cuda:0"}
    assert torch.cuda.current_device() == 0


@pytest.fixture
def one_rank(monkeypatch):
    """A process group of one, which needs no back end."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    yield
    torch.cuda.set_device(0)


@two_cards
@pytest.mark.parametrize(("device", "local_rank"), [("cuda:1", "0"), ("auto", "1"), ("cuda", "1")])
def test_a_ranks_card_becomes_the_current_one_where_objects_are_gathered(device, local_rank, one_rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert devices(fitted("stack", device=device, distributed=True)) == {"cuda:1"}
    assert torch.cuda.current_device() == 1


def test_a_task_that_sees_one_card_uses_it_whatever_its_local_rank(one_rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices(fitted("relu", distributed=True)) == {"cuda:0"}
