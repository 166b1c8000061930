"""Training and sampling choose a route once, for the work that they then give it."""

import signal

import numpy as np
import pytest
import scipy.sparse
import torch
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, load
from fastrbm.data import feed, shuffle
from fastrbm.inference import sweeps
from fastrbm.training import loop
from fastrbm_kernels import select
from fastrbm_kernels.job import JUMPS, SWEEPS, UPDATES

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
DATA = np.random.default_rng(0).random((90, 24))
BITS = DATA < 0.5
SHORT = {"n_iter": 4, "batch_size": 16, "random_state": 0}
MODELS = [ReluRBM(6, **SHORT), ReluLayer(**SHORT), BernoulliRBM(6, **SHORT)]


@pytest.mark.parametrize("model", MODELS, ids=type)
def test_a_run_chooses_once_and_says_how_long_it_is(model, monkeypatch):
    requests = spy_on_routes(monkeypatch)
    monkeypatch.setattr(loop, "steps_between_waits", lambda *_: 5)
    model = clone(model).fit(DATA, DATA[:, :3]).partial_fit(DATA, DATA[:, :3])
    fit, stream = (request for request in requests if request.job.operation != JUMPS)
    assert fit.planned_steps == sum(fit.launches) == 24 and len(fit.launches) > 4
    assert stream.planned_steps is None and fit.preferred is None and stream.preferred is None
    assert model.route_ == select.choose(stream.job).name


def test_one_job_covers_the_batches_before_and_after_held_rows_rejoin(monkeypatch):
    sizes = set()

    def note_size(job, arguments):
        if job.operation == UPDATES:
            sizes.add(len(arguments[1]) // len(arguments[2]))

    requests = spy_on_routes(monkeypatch, note_size)
    BernoulliRBM(4, batch_size=86, random_state=0).fit(BITS)
    assert sizes == {81, 45}
    assert [request.job.rows for request in requests if request.job.operation == UPDATES] == [128]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("inputs", [DATA, BITS, scipy.sparse.csr_array(DATA)], ids=["float64", "bool", "sparse"])
def test_the_job_has_the_types_that_the_feed_delivers(inputs, streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(shuffle, "WINDOW_VALUES", 500)
        monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    delivered = set()
    requests = spy_on_routes(monkeypatch, lambda job, arguments: delivered.add(tuple(a.dtype for a in arguments[:2])))
    ReluLayer(**SHORT).fit(inputs, DATA[:, :3].copy())
    assert delivered == {(request.job.visible_type, request.job.hidden_type) for request in requests}


def test_a_checkpoint_names_its_routes_and_resume_asks_for_them(tmp_path, monkeypatch):
    model = BernoulliRBM(6, n_temperatures=3, **SHORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("FASTRBM_ROUTE", "reference")
        patch.setattr(loop, "steps_between_waits", lambda *_: 1)
        spy_on_routes(patch, lambda job, _: job.operation == UPDATES and signal.raise_signal(signal.SIGINT))
        model.fit(BITS, checkpoint=tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.route_ == model.route_ == "reference"
    requests = spy_on_routes(monkeypatch)
    assert loaded.resume(BITS).route_ == "reference"
    assert [(request.job.operation, request.preferred) for request in requests] == [
        (UPDATES, "reference"),
        (SWEEPS, "reference"),
    ]
    assert requests[1].planned_steps is None


def test_finished_layers_and_given_parameters_choose_nothing(monkeypatch):
    stack = DeepBeliefNetwork([5, 3], **SHORT).fit(DATA)
    requests = spy_on_routes(monkeypatch)
    assert all(layer.route_ for layer in stack.resume(DATA).layers_)
    assert ReluRBM.from_parameters(np.ones((2, 2)), [0, 0], [0, 0]).route_ is None
    assert not requests


def test_ctrl_c_is_not_held_back_while_a_route_is_chosen(monkeypatch):
    def interrupted_trial(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The trial went on.")

    monkeypatch.setattr(select, "choose", interrupted_trial)
    with pytest.raises(KeyboardInterrupt):
        ReluRBM(6, **SHORT).fit(DATA)


@pytest.fixture(scope="module")
def wide():
    return BernoulliRBM(22, **SHORT).fit(BITS)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda model: model.gibbs(BITS, 50), [(torch.bool, 50)]),
        (lambda model: model.gibbs(DATA, 50), [(torch.float32, 1), (torch.bool, 49)]),
        (lambda model: model.sample(5, n_steps=50), [(torch.bool, 1), (torch.bool, 50)]),
        (lambda model: model.sample(5, n_steps=50, n_temperatures=3), [(torch.bool, 1), (torch.bool, 50)]),
        (lambda model: model.impute(np.where(BITS, np.nan, DATA), n_steps=40), [(torch.float32, 40), (torch.bool, 20)]),
    ],
)
def test_samplers_plan_the_sweeps_that_they_make_on_bool_where_they_can(wide, call, expected, monkeypatch):
    wide.sample(n_steps=1)  # the search for modes is made once
    requests = spy_on_routes(monkeypatch)
    call(wide)
    requests = [request for request in requests if request.job.operation == SWEEPS]
    assert [(request.job.visible_type, request.planned_steps) for request in requests] == expected
    assert all(sum(request.launches) == request.planned_steps for request in requests)


def test_sweeps_are_planned_over_all_chunks_of_the_rows(wide, monkeypatch):
    requests = spy_on_routes(monkeypatch)
    monkeypatch.setattr("fastrbm.data.sources.CHUNK_VALUES", {"cpu": 24 * 30, "cuda": 24 * 30})
    wide.gibbs(BITS, 7)
    assert [request.planned_steps for request in requests] == [21] * 3


def test_annealing_plans_both_directions_on_bool_chains(wide, monkeypatch):
    requests = spy_on_routes(monkeypatch)
    wide.log_partition("annealed", n_chains=64, n_steps=300)
    tempered = [request for request in requests if request.job.tempered]
    assert [(request.planned_steps, sum(request.launches)) for request in tempered] == [(600, 300)] * 2
    assert {request.job.visible_type for request in requests} == {torch.bool}


def test_results_do_not_depend_on_how_sweeps_are_cut_into_launches(wide, monkeypatch):
    def results():
        log_z = wide.log_partition("annealed", n_chains=64, n_steps=300, random_state=0)
        tempered = BernoulliRBM(6, n_temperatures=3, **SHORT).fit(BITS)
        return log_z.value, wide.sample(9, n_steps=20, random_state=0), tempered.components_

    whole = results()
    monkeypatch.setattr(sweeps, "steps_between_waits", lambda *_, **__: 3)
    requests = spy_on_routes(monkeypatch)
    cut = results()
    assert max(max(request.launches) for request in requests if request.job.operation == SWEEPS) == 3
    assert cut[0] == pytest.approx(whole[0], abs=1e-4)
    np.testing.assert_equal(cut[1:], whole[1:])


def test_what_no_route_can_take_is_refused_before_any_launch(wide, monkeypatch):
    requests = spy_on_routes(monkeypatch)
    with pytest.raises(ValueError, match="sweeps must be from 1 to"):
        BernoulliRBM(6, gibbs_steps=2**30 + 1, **SHORT).fit(BITS)
    with pytest.raises(ValueError, match="precision"):
        BernoulliRBM.from_parameters(np.ones((24, 2)), np.ones(24), [0, 0]).set_params(precision="low").gibbs(BITS)
    damaged = ReluRBM(6, **SHORT).fit(DATA)
    requests.clear()
    damaged._learner.state = damaged._learner.state._replace(weight_velocity=torch.zeros(3, 6))
    with pytest.raises(ValueError, match="weight_velocity has shape"):
        damaged.partial_fit(DATA)
    monkeypatch.setattr("fastrbm.estimators.inputs.MOST_ROWS", 10)
    with pytest.raises(ValueError, match="batch_size can be at most 10"):
        ReluRBM(6, **SHORT).fit(DATA)
    monkeypatch.setattr(sweeps, "MOST_ROWS", 100)
    with pytest.raises(ValueError, match="at most 100 chains"):
        wide.sample(60, n_steps=1, n_temperatures=2)
    assert not any(request.job.tempered or request.job.operation != SWEEPS for request in requests)


def test_counts_may_be_numpy_integers():
    counts = {"n_components": 4, "n_temperatures": 2, "n_chains": 20, "gibbs_steps": 2, "batch_size": 16, "n_iter": 2}
    plain, numpy = (
        BernoulliRBM(random_state=0, **{name: kind(count) for name, count in counts.items()})
        .fit(BITS)
        .sample(kind(3), n_steps=kind(2), n_temperatures=kind(2))
        for kind in (int, np.int64)
    )
    np.testing.assert_array_equal(plain, numpy)
