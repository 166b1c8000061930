"""With the automatic rate, a fit whose score collapses goes back to its best parameters and on more slowly."""

import numpy as np
import pytest
from route_spy import spy_on_routes
from sklearn.base import clone

from fastrbm import BernoulliRBM, load
from fastrbm.learners import collapse, pcd_schedules
from fastrbm.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
RANDOM = np.random.default_rng(0)
# Rows that differ mostly in brightness, as patches of photographs do: one direction has a very large variance.
ROWS = RANDOM.random((1024, 300)) < RANDOM.random((1024, 1))
MODEL = BernoulliRBM(200, n_iter=8, random_state=0)
COINS = 300 * np.log(0.5)


@pytest.fixture(autouse=True)
def too_high_a_rate(monkeypatch):
    monkeypatch.setattr(pcd_schedules.PcdSchedules, "_auto_rate", lambda *_: 1.5)


def test_a_collapse_is_taken_back(monkeypatch):
    model = clone(MODEL).fit(ROWS)
    assert model.diagnostics_["collapses"] > 0 and model.score_samples(ROWS).mean() > 0.8 * COINS
    monkeypatch.setattr(collapse.Guard, "check", lambda *_: None)
    unguarded = clone(MODEL).fit(ROWS)
    assert unguarded.score_samples(ROWS).mean() < COINS
    assert model.history_["step_size"][-2] <= 1.001 * collapse.SLOWDOWN * unguarded.history_["step_size"][-2]


def test_a_stream_is_guarded_too(monkeypatch):
    monkeypatch.setattr(pcd_schedules.PcdSchedules, "damps", lambda *_: False)  # which would prevent the collapse

    def streamed_score():
        model = clone(MODEL)
        for _ in range(8):
            model.partial_fit(ROWS)
        return model.score_samples(ROWS).mean()

    assert streamed_score() > COINS
    monkeypatch.setattr(collapse.Guard, "check", lambda *_: None)
    assert streamed_score() < COINS


def test_a_prior_that_costs_the_whole_gain_is_no_collapse(monkeypatch):
    monkeypatch.setattr(pcd_schedules.PcdSchedules, "_auto_rate", lambda *_: 0.2)
    model = BernoulliRBM(4, n_iter=8, random_state=0).fit(ROWS).set_params(l1=0.5)
    for _ in range(8):
        model.partial_fit(ROWS)
    assert not model.components_.any()


def test_a_rate_that_the_user_gave_is_never_changed():
    model = clone(MODEL).set_params(learning_rate=lambda done: 1.5).fit(ROWS)
    assert model.history_["step_size"] == [1.5] * 8 and "collapses" not in model.diagnostics_


def test_a_run_that_stops_after_a_collapse_resumes_bit_for_bit(monkeypatch, tmp_path):
    whole, rates = clone(MODEL).fit(ROWS), []

    def stop_later(job, arguments):
        rates.extend(arguments[2].tolist())
        if len(rates) > 40:
            raise RuntimeError("stopped")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
        patch.setattr(loop, "steps_between_waits", lambda *_: 5)
        spy_on_routes(patch, stop_later)
        clone(MODEL).fit(ROWS, checkpoint=tmp_path / "run", checkpoint_seconds=1e-9)
    assert rates[-1] < 0.7
    resumed = load(tmp_path / "run").resume(ROWS, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.components_, whole.components_)
    assert load(tmp_path / "run").diagnostics_ == whole.diagnostics_


def test_an_edit_is_not_taken_for_a_collapse():
    model = clone(MODEL).fit(ROWS)
    model.components_ = np.zeros_like(model.components_)
    model.intercept_visible_ = np.full(300, -300.0)
    for _ in range(3):
        model.partial_fit(ROWS)
    assert model.intercept_visible_.mean() < -50
