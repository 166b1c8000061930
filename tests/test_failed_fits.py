"""A call that fails before it has trained leaves the model as it was. One that fails later keeps what it learnt."""

import numpy as np
import pandas as pd
import pytest
import torch
from route_spy import spy_on_routes
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM
from fastrbm.errors import DivergenceError
from fastrbm.storage import layout
from fastrbm.training import loop, validation
from fastrbm_kernels import select
from fastrbm_kernels.job import STEPS, SWEEPS

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
DATA = (np.random.default_rng(0).random((90, 20)) < 0.5).astype(np.float32)
TARGETS = DATA[:, :3]
SHORT = {"n_iter": 4, "batch_size": 16, "random_state": 0}
MODELS = {
    "relu": ReluRBM(6, **SHORT),
    "layer": ReluLayer(**SHORT),
    "bernoulli": BernoulliRBM(6, **SHORT),
    "weighted and tempered": BernoulliRBM(6, beta=0.5, n_temperatures=3, **SHORT),
    "stack": DeepBeliefNetwork([BernoulliRBM(8), 5], **SHORT),
}


def fail_to_choose(monkeypatch):
    def choose(*arguments, **options):
        raise RuntimeError("broken route")

    monkeypatch.setattr(select, "choose", choose)


def fail_in_launch(monkeypatch, number=1):
    """The launch spoils the weights first."""
    launches = iter(range(1, 10**9))

    def before(job, arguments):
        if job.operation != SWEEPS and next(launches) == number:
            arguments[4].weight.fill_(torch.nan)
            raise RuntimeError("broken route")

    spy_on_routes(monkeypatch, before)


def contents(model):
    tensors = {}
    description = repr(layout.describe(model._saved(), tensors))
    return description, {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("fail", [fail_to_choose, fail_in_launch])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("name", MODELS)
def test_a_new_model_stays_unfitted(name, method, fail, monkeypatch):
    model = clone(MODELS[name])
    before = set(vars(model))
    fail(monkeypatch)
    with pytest.raises(RuntimeError, match="broken route"):
        getattr(model, method)(pd.DataFrame(DATA).add_prefix("x"), TARGETS)
    assert set(vars(model)) == before
    with pytest.raises(NotFittedError):
        model.score(DATA, TARGETS)


@pytest.mark.parametrize("fail", [fail_to_choose, fail_in_launch])
@pytest.mark.parametrize(("method", "rows"), [("fit", DATA[:, :9]), ("partial_fit", DATA / 4)])
@pytest.mark.parametrize("name", MODELS)
def test_a_fitted_model_stays_as_it_was(name, method, rows, fail, monkeypatch):
    model = clone(MODELS[name]).fit(DATA, TARGETS)
    model.preprocessing = {"kept": True}
    before = contents(model)
    fail(monkeypatch)
    with pytest.raises(RuntimeError, match="broken route"):
        getattr(model, method)(rows, TARGETS)
    np.testing.assert_equal(contents(model), before)


@pytest.mark.parametrize("name", ["relu", "layer", "weighted and tempered", "stack"])
def test_a_later_failure_keeps_the_steps_so_far_and_can_be_resumed(name, monkeypatch):
    unbroken = clone(MODELS[name]).fit(DATA, TARGETS)
    model = clone(MODELS[name])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="broken route"):
        patch.setattr(loop, "steps_between_waits", lambda *_: 1)
        fail_in_launch(patch, number=15)
        model.fit(DATA, TARGETS)
    assert model.n_iter_ == 2
    assert model.resume(DATA, TARGETS).score(DATA, TARGETS) == unbroken.score(DATA, TARGETS)


def test_a_stack_whose_second_layer_fails_is_its_first_layer_and_resumes(monkeypatch):
    def fail_above(job, arguments):
        if job.operation == STEPS:
            raise RuntimeError("broken route")

    model = clone(MODELS["stack"])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="broken route"):
        spy_on_routes(patch, fail_above)
        model.fit(DATA)
    assert len(model.layers_) == 1
    assert model.resume(DATA).score(DATA) == clone(model).fit(DATA).score(DATA)


def test_a_fit_that_diverges_at_once_keeps_its_starting_parameters():
    model = ReluRBM(6, rule="published", **SHORT)
    with pytest.raises(DivergenceError):
        model.fit(DATA * 1e30)
    assert model.n_iter_ == 0 and np.isfinite(model.components_).all()


def test_a_second_fit_that_diverges_at_once_leaves_the_first():
    model = ReluRBM(6, **SHORT).fit(DATA)
    before = model.transform(DATA)
    with pytest.raises(DivergenceError):
        model.set_params(rule="published").fit(DATA * 1e30)
    np.testing.assert_array_equal(model.transform(DATA), before)


def stopped_while_scoring(model, monkeypatch, at_epoch):
    check = validation.check

    def fail(learner, data, progress):
        if progress.epoch + 1 == at_epoch:
            raise MemoryError
        return check(learner, data, progress)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(validation, "check", fail)
        model.fit(DATA, TARGETS)
    return model


@pytest.mark.parametrize("at_epoch", [2, 4])
@pytest.mark.parametrize("name", ["relu", "layer", "bernoulli"])
def test_a_fit_that_fails_while_scoring_resumes_bit_for_bit(name, at_epoch, monkeypatch):
    model = stopped_while_scoring(clone(MODELS[name]), monkeypatch, at_epoch).resume(DATA, TARGETS)
    whole = clone(model).fit(DATA, TARGETS)
    np.testing.assert_array_equal(model.components_, whole.components_)
    assert model.history_ == whole.history_


@pytest.mark.parametrize("name", ["relu", "layer", "bernoulli"])
def test_resume_goes_on_from_an_edit(name, monkeypatch):
    edited, plain = (stopped_while_scoring(clone(MODELS[name]), monkeypatch, at_epoch=3) for _ in range(2))
    edited.intercept_hidden_ += 30
    gap = edited.resume(DATA, TARGETS).intercept_hidden_ - plain.resume(DATA, TARGETS).intercept_hidden_
    assert gap.mean() > 10


def test_a_bernoulli_model_trains_on_after_it_diverged(monkeypatch):
    model = clone(MODELS["bernoulli"]).fit(DATA)
    before = model.components_.copy()
    with monkeypatch.context() as patch, pytest.raises(DivergenceError):
        spy_on_routes(patch, lambda job, arguments: [tensor.fill_(torch.nan) for tensor in arguments[4][:6]])
        model.partial_fit(DATA)
    np.testing.assert_array_equal(model.components_, before)
    assert model.partial_fit(DATA).n_iter_ == 5
