import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import chisquare

from fastrbm import BernoulliRBM
from fastrbm.errors import LikelihoodWarning
from fastrbm.inference.sampling import Sampler


def states(units):
    return np.array(list(itertools.product((0.0, 1.0), repeat=units)))


def random_model(visible, hidden, seed=0, size=1.0):
    random = np.random.default_rng(seed)
    parameters = (size * random.standard_normal(shape) for shape in ((visible, hidden), visible, hidden))
    return BernoulliRBM.from_parameters(*parameters, random_state=0)


def joint_table(model):
    v, h = states(model.components_.shape[1]), states(len(model.components_))
    return v @ model.components_.T @ h.T + (v @ model.intercept_visible_)[:, None] + h @ model.intercept_hidden_


def two_modes(units=8):
    """Plain sweeps almost never cross between all-off and all-on, which has a share of 0.8."""
    return BernoulliRBM.from_parameters(
        np.full((units, 2), 6.0), np.full(units, -6.0), np.full(2, -3.0 * units + 0.7), random_state=0
    )


@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 99), st.sampled_from([0.1, 3.0, 50.0, 2000.0]))
def test_exact_log_z_and_likelihood_match_brute_force(visible, hidden, seed, size):
    model = random_model(visible, hidden, seed, size)
    table, log_z = joint_table(model), model.log_partition()
    assert log_z.exact and log_z.lower == log_z.value == log_z.upper == pytest.approx(logsumexp(table), rel=1e-12)
    np.testing.assert_allclose(
        model.log_likelihood(states(visible)), logsumexp(table, 1) - logsumexp(table), atol=1e-9 * size
    )


def test_enumeration_over_many_blocks():
    model, v = random_model(16, 1000, size=0.2), states(16)
    assert model.log_partition().value == pytest.approx(logsumexp(-model.free_energy(v)), rel=1e-12)


def test_pseudo_likelihood_is_the_sum_of_the_conditionals():
    model, v = random_model(5, 3), states(5)
    flipped = [np.where(np.arange(5) == unit, 1 - v, v) for unit in range(5)]
    expected = -sum(np.logaddexp(0, model.free_energy(v) - model.free_energy(other)) for other in flipped)
    np.testing.assert_allclose(model.score_samples(v), expected, rtol=1e-7)


@pytest.fixture(scope="module")
def trained(binary_digits):
    return BernoulliRBM(12, n_iter=100, random_state=0).fit(binary_digits)


def test_the_interval_covers_the_exact_value(trained):
    bare = BernoulliRBM.from_parameters(trained.components_.T, trained.intercept_visible_, trained.intercept_hidden_)
    exact = trained.log_partition().value
    estimates = [
        m.log_partition("annealed", n_steps=500, random_state=seed) for seed in range(10) for m in (trained, bare)
    ]
    assert sum(z.lower <= exact <= z.upper for z in estimates) >= 18
    assert all(not z.exact and z.upper - z.lower < 1 for z in estimates)


def test_annealing_is_the_default_past_25_units():
    blocks = [random_model(15, 13, seed, 0.7) for seed in range(2)]
    weight = np.zeros((30, 26))
    weight[:15, :13], weight[15:, 13:] = (block.components_.T for block in blocks)
    biases = (
        np.concatenate([getattr(block, name) for block in blocks])
        for name in ("intercept_visible_", "intercept_hidden_")
    )
    model = BernoulliRBM.from_parameters(weight, *biases, random_state=0)
    log_z = model.log_partition()
    assert not log_z.exact and log_z.value == pytest.approx(
        sum(block.log_partition().value for block in blocks), abs=0.1
    )
    with pytest.raises(ValueError, match="at most 25"):
        model.log_partition("exact")


def test_disagreeing_directions_are_reported(trained):
    with pytest.warns(LikelihoodWarning, match="disagree"):
        assert not trained.log_partition("annealed", n_steps=2, n_chains=128, random_state=0).directions_agree


def test_a_cached_log_z_never_outlives_the_parameters():
    model = random_model(5, 3).set_params(device="cpu")
    changes = [
        lambda: model.partial_fit(states(5)[:7]),
        lambda: model.components_.__imul__(2),
        lambda: setattr(model, "intercept_hidden_", np.ones(3)),
        lambda: model.set_params(n_iter=1).fit(states(5)),
    ]
    for change in changes:
        before = model.log_partition().value
        change()
        assert before != model.log_partition().value == pytest.approx(logsumexp(joint_table(model)))


@pytest.mark.parametrize("hidden", [3, 6])
@pytest.mark.parametrize("options", [{}, {"n_steps": 30}, {"n_steps": 30, "n_temperatures": 3}])
def test_samples_follow_the_exact_distribution(hidden, options):
    model = random_model(4, hidden, size=0.7)
    counts = np.bincount((model.sample(4000, **options) @ [8, 4, 2, 1]).astype(int), minlength=16)
    chances = np.exp(model.log_likelihood(states(4)))
    assert chisquare(counts, 4000 * chances / chances.sum()).pvalue > 1e-3


def test_tempering_crosses_between_modes_that_trap_plain_chains():
    model = two_modes()
    share = np.exp(model.log_likelihood(states(8)))[states(8).sum(1) > 4].sum()
    stuck = np.zeros((1000, 8), bool)
    assert model.gibbs(stuck, 200).mean() < 0.05
    sampler = Sampler(model._model(), seed=0)
    fair_coins = sampler.parameters.weight.new_zeros(sum(sampler.parameters.weight.shape))
    ends = sampler.tempered(fair_coins.new_zeros(1000, 8), fair_coins, 300, 8)
    assert float((ends.sum(1) > 4).float().mean()) == pytest.approx(share, abs=0.06)
    assert (model.sample(1000, n_steps=20).sum(1) > 4).mean() == pytest.approx(share, abs=0.06)


def test_a_model_with_no_data_finds_the_mode_that_its_biases_point_away_from():
    model = two_modes()
    exact, log_z = model.log_partition().value, model.log_partition("annealed")
    assert log_z.lower <= exact <= log_z.upper < log_z.lower + 1


def test_default_samples_cover_the_classes(binary_digits):
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    judge = LogisticRegression(max_iter=300).fit(binary_digits, load_digits().target)
    samples = BernoulliRBM(40, n_iter=150, random_state=0).fit(binary_digits).sample(400)
    assert np.bincount(judge.predict(samples), minlength=10).min() >= 15
    assert judge.predict_proba(samples).max(1).mean() > 0.75  # independent pixels give about 0.65


def test_samples_are_seeded_and_fresh_at_each_call():
    first, second = random_model(6, 3), random_model(6, 3)
    draws = first.sample(50)
    assert np.array_equal(draws, second.sample(50)) and not np.array_equal(draws, first.sample(50))
    assert np.array_equal(first.sample(50, random_state=3), first.sample(50, random_state=3))


def test_impute_gives_the_exact_conditionals_and_keeps_the_rest():
    model, v = random_model(5, 3), states(5)
    rows = np.array([[1, np.nan, 0, np.nan, 1], [0.3, 1, 1, 0, 0]])
    fits = (v[:, [0, 2, 4]] == [1, 0, 1]).all(1)
    expected = np.average(v[fits], 0, np.exp(model.log_likelihood(v[fits])))
    filled = model.impute(rows)
    np.testing.assert_allclose(filled[0], expected, atol=0.02)
    assert np.array_equal(filled[~np.isnan(rows)], rows[~np.isnan(rows)]) and np.isnan(rows).sum() == 2
    drawn = model.impute(np.tile(rows[0], (2000, 1)), draw=True, n_steps=20)
    assert set(np.unique(drawn)) == {0, 1}
    np.testing.assert_allclose(drawn.mean(0), expected, atol=0.04)
