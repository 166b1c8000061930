"""What the host code costs a GPU, as the stand-in counts it: waits, small operations and contexts."""

import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, load
from fastrbm.data import feed, shuffle, sources
from fastrbm.inference import enumeration, sampling, sweeps

cards = sys.modules.get("simulated.cards")
pytestmark = [
    pytest.mark.skipif(cards is None, reason="needs the stand-in: pytest -p simulated.cards"),
    pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning"),
]
DATA = (np.random.default_rng(0).random((64, 12)) < 0.5).astype(np.float32)
SHORT = {"n_iter": 2, "batch_size": 16, "random_state": 0}


def so_far(kind, module="fastrbm."):
    """By default in fastrbm itself, without the routes."""
    return sum(count for line, count in cards.counts[kind].items() if line and line.startswith(module))


def cost(call):
    cards.counts.clear()
    call()
    return so_far("waits"), so_far("operations")


@pytest.mark.parametrize(
    ("model", "most_waits", "most_operations"),
    [(BernoulliRBM(5), 3, 113), (ReluRBM(5), 3, 75), (ReluLayer(), 5, 110)],
    ids=["bernoulli", "relu", "layer"],
)
def test_the_cost_of_partial_fit(model, most_waits, most_operations):
    data, targets = torch.tensor(DATA, device="cuda"), torch.tensor(DATA[:, :3], device="cuda")
    model = clone(model).set_params(random_state=0).partial_fit(data, targets).partial_fit(data, targets)
    assert model.components_.any()  # a look that changes nothing must not add to it
    waits, operations = cost(lambda: model.partial_fit(data, targets))
    assert 0 < waits <= most_waits and 0 < operations <= most_operations


def test_jumps_and_checks_for_collapse_add_no_wait():
    data = torch.tensor(DATA, device="cuda")
    cost(lambda: BernoulliRBM(5, n_iter=10, batch_size=4, random_state=0).fit(data))
    modules = ("fastrbm_kernels.reference.jumps", "fastrbm.inference.pseudo_likelihood", "fastrbm.learners.collapse")
    assert all(so_far("operations", name) > 0 == so_far("waits", name) for name in modules)


def test_the_cost_of_a_tempered_update():
    model = BernoulliRBM(5, n_temperatures=3, learning_rate=0.1, batch_size=4, random_state=0).partial_fit(DATA[:8])
    two, twelve = cost(lambda: model.partial_fit(DATA[:8])), cost(lambda: model.partial_fit(DATA[:48]))
    assert twelve[0] == two[0] and 0 < twelve[1] - two[1] <= 10 * 8


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.sample(3, n_steps=40),
        lambda model: model.sample(3, n_steps=40, n_temperatures=3),
        lambda model: model.gibbs(DATA, 40),
        lambda model: model.gibbs(torch.tensor(np.tile(DATA > 0, (10, 1)), device="cuda")),
        lambda model: model.impute(np.where(DATA[:3], np.nan, 0), n_steps=80),
        lambda model: model.log_partition("annealed", n_chains=16, n_steps=40),
    ],
    ids=["sample", "tempered", "gibbs", "gibbs by chunks", "impute", "anneal"],
)
@pytest.mark.filterwarnings("ignore::fastrbm.errors.LikelihoodWarning")
def test_only_a_few_launches_are_ever_queued(call, monkeypatch):
    model = BernoulliRBM(5, **SHORT).fit(DATA)
    for module in (sweeps, sampling):
        monkeypatch.setattr(module, "steps_between_waits", lambda *_, **__: 1)
    monkeypatch.setitem(sources.CHUNK_VALUES, "cuda", 16 * 12)
    waits_at_launch = []
    spy_on_routes(monkeypatch, lambda job, arguments: waits_at_launch.append(so_far("waits")))
    call(model)
    _, launches_between_waits = np.unique(waits_at_launch, return_counts=True)
    assert len(waits_at_launch) >= 40 and launches_between_waits.max() <= 6


def test_short_sweeps_do_not_wait():
    model = BernoulliRBM(5, **SHORT).fit(DATA)
    cost(lambda: model.sample(3, n_steps=5, n_temperatures=3))
    assert so_far("operations") > 0 and so_far("waits", "fastrbm.runtime.pacing") == 0


def test_enumeration_waits_every_few_blocks(monkeypatch):
    monkeypatch.setitem(enumeration._BLOCK_VALUES, "cuda", 12)
    cost(BernoulliRBM(9, **SHORT).fit(DATA).log_partition)
    assert so_far("waits", "fastrbm.runtime.pacing") >= 2**9 // enumeration._BLOCKS_BETWEEN_WAITS - 4


def test_fine_tuning_waits_within_an_epoch():
    stack = DeepBeliefNetwork([5], **SHORT).fit(DATA)
    cost(lambda: stack.fine_tune_autoencoder(DATA, n_iter=1, batch_size=1))
    assert so_far("waits", "fastrbm.runtime.pacing") == 6


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 400)
    monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    return scipy.sparse.csr_array(DATA)


def test_streaming_touches_only_the_models_card(streamed):
    cards.counts.clear()
    stack = DeepBeliefNetwork([BernoulliRBM(6), 3], device="cuda:1", **SHORT).fit(streamed)
    stack.fine_tune_autoencoder(streamed, n_iter=1)
    assert set(cards.counts["contexts"]) == {1}


def test_a_cpu_model_asks_nothing_of_cuda(streamed, monkeypatch):
    for name in ("current_device", "current_stream", "Stream", "stream", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"torch.cuda.{name} was called"))
    cards.counts.clear()
    DeepBeliefNetwork([BernoulliRBM(6), BernoulliRBM(3)], device="cpu", **SHORT).fit(streamed).sample(n_steps=2)
    assert not cards.counts["contexts"]


@pytest.mark.parametrize(
    "method",
    ["fit", "partial_fit", "resume", "transform", "inverse_transform", "score", "score_samples", "gibbs", "impute"],
)
def test_data_on_one_card_touch_no_other(method, tmp_path):
    data = torch.tensor(DATA, device="cuda:1")
    BernoulliRBM(12, **SHORT).fit(data).save(tmp_path / "model")
    cards.counts.clear()
    getattr(load(tmp_path / "model"), method)(data)
    assert set(cards.counts["contexts"]) == {1}
