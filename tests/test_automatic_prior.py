"""The L2 prior that comes on when a model begins to learn its rows by heart."""

import signal

import numpy as np
import pytest
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, load
from fastrbm_kernels.job import UPDATES

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
RANDOM = np.random.default_rng(0)
PATTERNS = RANDOM.random((2, 60)) < 0.5
# All but one of the hidden units can only fit the noise.
TRAIN, HELD, TEST = PATTERNS[RANDOM.integers(2, size=(3, 512))] ^ (RANDOM.random((3, 512, 60)) < 0.1)
MODEL = BernoulliRBM(16, n_iter=1000, random_state=0)


@pytest.fixture(scope="module")
def fitted():
    return clone(MODEL).fit(TRAIN, validation=HELD)


def test_it_comes_on_for_spare_units_and_helps_new_rows(fitted):
    without = clone(MODEL).set_params(l2=0).fit(TRAIN, validation=HELD)
    assert 0 < fitted.diagnostics_["l2"] <= 10 / len(TRAIN) and "l2" not in without.diagnostics_
    assert fitted.score(TEST) > without.score(TEST) + 0.05


def test_a_default_fit_takes_the_prior_before_it_stops_early(monkeypatch):
    monkeypatch.setattr("fastrbm.training.validation.FIRST_MILESTONE", 1)
    stopped, model = (BernoulliRBM(64, l2=l2, random_state=0).fit(TRAIN[:200]) for l2 in (0, "auto"))
    assert model.diagnostics_["l2"] > 0 and model.n_iter_ > 2 * stopped.n_iter_


def test_it_stays_off_while_new_rows_gain_too(binary_digits):
    model = BernoulliRBM(12, n_iter=100, validation_fraction=0.2, random_state=0)
    without = clone(model).set_params(l2=0).fit(binary_digits)
    assert model.fit(binary_digits).diagnostics_["l2"] == 0
    np.testing.assert_allclose(model.components_, without.components_, atol=1e-6)


@pytest.mark.parametrize("setting", [{"learning_rate": 0.3}, {"l1": 1e-5}])
def test_it_never_changes_a_rule_that_the_user_gave(setting):
    left, without = (clone(MODEL).set_params(l2=l2, **setting).fit(TRAIN, validation=HELD) for l2 in ("auto", 0))
    np.testing.assert_array_equal(left.components_, without.components_)


@pytest.mark.parametrize("has_come_on", [False, True])
def test_a_run_resumes_bit_for_bit_on_either_side_of_it(fitted, has_come_on, tmp_path, monkeypatch):
    model = clone(MODEL)

    def interrupt(job, arguments):
        if job.operation == UPDATES and model._progress.milestone and bool(arguments[5].l2) == has_come_on:
            if not interrupted:
                signal.raise_signal(signal.SIGINT)
            interrupted.append(True)

    interrupted = []
    spy_on_routes(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(TRAIN, validation=HELD, checkpoint=tmp_path / "model")
    resumed = load(tmp_path / "model").resume(TRAIN, validation=HELD)
    assert resumed.diagnostics_["l2"] == fitted.diagnostics_["l2"]
    np.testing.assert_array_equal(resumed.components_, fitted.components_)
