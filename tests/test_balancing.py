"""Shares come out right where jumps are refused, and in a stream, which cannot settle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import clone
from test_modes import ROWS, distance, own_shares, shares

from fastrbm import BernoulliRBM
from fastrbm.inference.modes import _grouped
from fastrbm.learners import balancing, pcd_schedules, pcd_stepper
from fastrbm.learners.balancing import best_shift
from fastrbm.learners.damping import NEWTON_SHARE, Damper
from fastrbm_kernels.state import Parameters

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
MODEL = BernoulliRBM(8, n_iter=150, random_state=0)


@pytest.fixture
def refused_jumps(monkeypatch):
    monkeypatch.setattr(pcd_stepper.PcdStepper, "_jump", lambda self, _, hidden, *__, **___: hidden[:, 0] & False)


def test_balancing_gives_the_shares_that_refused_jumps_cannot(refused_jumps, monkeypatch):
    assert distance(own_shares(clone(MODEL).fit(ROWS)), shares(ROWS)) < 0.03
    monkeypatch.setattr(pcd_stepper, "worth_balancing", lambda *_: False)
    assert distance(own_shares(clone(MODEL).fit(ROWS)), shares(ROWS)) > 0.2


def test_a_mode_is_not_removed_if_all_its_runs_look_like_strays(refused_jumps, monkeypatch):
    survey = balancing._survey

    def with_a_strict_second_mode(*arguments):
        found = survey(*arguments)
        found.least_likeness[np.argsort(found.data_shares)[-2]] = torch.inf
        return found

    monkeypatch.setattr(balancing, "_survey", with_a_strict_second_mode)
    assert distance(own_shares(clone(MODEL).fit(ROWS)), shares(ROWS)) < 0.03


def test_balancing_follows_the_rows_weights(refused_jumps):
    modes = np.array([shares(row[None]) for row in ROWS])
    weights = modes @ (1 / shares(ROWS))
    assert distance(own_shares(clone(MODEL).fit(ROWS, sample_weight=weights)), np.full(3, 1 / 3)) < 0.04


@given(st.integers(0, 99), st.integers(2, 6))
def test_the_best_shift_gives_far_modes_their_shares(seed, count):
    random = np.random.default_rng(seed)
    means = np.where(random.random((count, 400)) < 0.5, 0.98, 0.02)
    log_masses, wanted = 10 * random.standard_normal(count), random.dirichlet(np.full(count, 3))
    shift, gain = best_shift(log_masses, means, wanted)
    assert distance(softmax(log_masses + means @ shift), wanted) < 0.02 and gain >= 0


def test_a_rare_crossing_does_not_join_two_modes():
    paths = np.random.default_rng(0).integers(2, size=(13, 100)) + 2 * (np.arange(100) % 2)
    paths[6:, 0], paths[3:, 1] = 2, 0
    assert _grouped(paths, cells=4).tolist() == [0, 0, 2, 2]


def test_a_stream_gives_each_mode_its_share(monkeypatch):
    def streamed_distance():
        model = clone(MODEL)
        for _ in range(40):
            model.partial_fit(np.tile(ROWS, (8, 1)))
        return distance(own_shares(model), shares(ROWS))

    assert streamed_distance() < 0.08
    monkeypatch.setattr(pcd_schedules.PcdSchedules, "damps", lambda *_: False)
    assert streamed_distance() > 0.2


@given(st.integers(0, 99))
def test_damping_is_an_implicit_step_under_the_rows_curvature(seed):
    random = np.random.default_rng(seed)
    before, change = (Parameters(*(torch.tensor(random.standard_normal(s)) for s in ((4, 3), 4, 3))) for _ in range(2))
    rows, rates = torch.tensor(random.random((30, 4))), torch.full((4,), 0.5, dtype=torch.float64)
    damper, moved = Damper(before, rows), Parameters._make(map(torch.add, before, change))
    damper.limit(rates)
    damper.damp(moved)

    hidden = before.hidden_sums(rows).sigmoid()
    v, h = rows - rows.mean(0), hidden - hidden.mean(0)

    def centred(weight, visible_bias, hidden_bias):
        return torch.cat(
            [weight.flatten(), visible_bias + weight @ hidden.mean(0), hidden_bias + rows.mean(0) @ weight]
        )

    curvature = torch.cat([(v[:, :, None] * h[:, None]).flatten(1), v, h], 1).T.cov(correction=0)
    wanted = torch.linalg.solve(torch.eye(19) + curvature * rates.sum() / NEWTON_SHARE, centred(*change))
    torch.testing.assert_close(centred(*map(torch.sub, moved, before)), wanted)
