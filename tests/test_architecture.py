"""The shape of the package: imports point one way, estimators are shallow, and reading a model does not change it."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, load, nn

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
DATA = (np.random.default_rng(0).random((40, 24)) < 0.5).astype(np.float32)
SHORT = {"n_iter": 2, "random_state": 0}
MODELS = [
    ReluRBM(3, **SHORT),
    ReluLayer(**SHORT),
    BernoulliRBM(22, **SHORT),
    DeepBeliefNetwork([BernoulliRBM(5), BernoulliRBM(3)], **SHORT),
]


def test_imports_point_down_and_form_no_circle():
    """pyproject.toml has the layers."""
    lint = "import sys, importlinter.cli as cli; sys.exit(cli.lint_imports(no_cache=True))"
    run = subprocess.run([sys.executable, "-c", lint], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0 and "4 kept, 0 broken" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("model", MODELS, ids=type)
def test_an_estimator_has_at_most_two_base_classes_of_ours(model):
    assert sum(base.__module__.startswith("fastrbm") for base in type(model).__mro__[1:]) <= 2


@pytest.mark.parametrize("model", MODELS, ids=type)
def test_fit_reaches_a_route_in_at_most_five_calls(model, monkeypatch):
    depths = []

    def count_calls(job, arguments):
        # Each of our frames makes one call, and the last of them is to the route.
        depths.append(sum(frame.frame.f_globals["__name__"].startswith("fastrbm") for frame in inspect.stack(0)))

    spy_on_routes(monkeypatch, count_calls)
    clone(model).fit(DATA, DATA[:, :2])
    assert 0 < min(depths) <= max(depths) <= 5


@pytest.mark.parametrize("model", MODELS, ids=type)
def test_reading_a_model_does_not_change_what_it_saves(model, tmp_path):
    def saved():
        model.save(tmp_path / "model")
        return safetensors.numpy.load_file(tmp_path / "model")

    model = clone(model).fit(DATA, DATA[:, :2]).set_params(verbose=1)
    before = saved()
    model.score(DATA, DATA[:, :2])
    if hasattr(model, "sample"):
        assert not np.array_equal(model.sample(20), model.sample(20))
    if isinstance(model, BernoulliRBM):
        model.gibbs(DATA)
        model.impute(np.where(DATA, np.nan, DATA))
        model.log_partition("annealed", n_steps=100)
        nn.BernoulliRBM.from_estimator(model)
    np.testing.assert_equal(saved(), before)


def test_a_model_becomes_fitted_once_it_has_all_three_parameters(tmp_path):
    model = BernoulliRBM(2)
    model.components_ = np.ones((2, 3))
    model.intercept_hidden_ = [-1, -1]
    assert not model.__sklearn_is_fitted__()
    model.intercept_visible_ = [0, 0, 0]
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").transform([[0, 1, 0]]), [[0.5, 0.5]])
