import numpy as np
import pytest
import sklearn.neural_network
import torch
from hypothesis import given
from hypothesis import strategies as st
from route_spy import spy_on_routes
from sklearn.datasets import load_digits

from fastrbm import BernoulliRBM, TrainingWarning, interop, ops
from fastrbm.inference.enumeration import bits_of
from fastrbm.inference.likelihood import free_energy
from fastrbm.learners.averaging import POWER, stretches
from fastrbm_kernels.job import UPDATES
from fastrbm_kernels.reference import weighted
from fastrbm_kernels.reference.random import philox_uniforms


@pytest.fixture(scope="module")
def split(binary_digits):
    order = np.random.default_rng(0).permutation(len(binary_digits))
    return binary_digits[order[:1300]], binary_digits[order[1300:]], load_digits().target[order[:1300]]


@pytest.mark.parametrize("by_label", [False, True])
def test_defaults_beat_sklearn_at_its_best_rate(split, by_label):
    train, test, labels = split
    train = train[np.argsort(labels)] if by_label else train
    rivals = [
        sklearn.neural_network.BernoulliRBM(10, learning_rate=rate, n_iter=30, random_state=0).fit(train)
        for rate in (0.01, 0.03, 0.1, 0.3)
    ]
    best = max(interop.from_sklearn(rival).score(test) for rival in rivals)
    assert BernoulliRBM(10, random_state=0).fit(train).score(test) > best + 0.2


def random_state(visible, hidden, chains, data):
    torch.manual_seed(0)
    parameters = [torch.randn(shape, dtype=torch.float64) * 0.3 for shape in ((visible, hidden), (visible,), (hidden,))]
    return ops.weighted_state(parameters, data.mean(0), chains, seed=5)


def test_uncentred_with_beta_one_is_plain_pcd():
    data = torch.rand(12, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    state = random_state(6, 4, 9, data)
    w, bv, bh, h = (tensor.double().clone() for tensor in (*state[:3], state.chains))
    rule = ops.UpdateRule(centered=False, sampled_hidden=True)
    weighted.weighted_updates(data, torch.arange(12), torch.full((3,), 0.25), torch.ones(3), state, rule)
    for step, x in enumerate(data.split(4)):
        mu, down = (x @ w + bh).sigmoid(), (h @ w.T + bv).sigmoid()
        v = (philox_uniforms(5, 2 * step, torch.arange(9), 6) < down).double()
        h = (philox_uniforms(5, 2 * step + 1, torch.arange(9), 4) < (v @ w + bh).sigmoid()).double()
        w, bv, bh = (
            w + (x.T @ mu / 4 - v.T @ h / 9) / 4,
            bv + (x.mean(0) - v.mean(0)) / 4,
            bh + (mu.mean(0) - h.mean(0)) / 4,
        )
    torch.testing.assert_close(list(state[:3]), [w, bv, bh])


@pytest.mark.parametrize("centered", [False, True])
def test_l1_on_exact_gradients_ends_at_a_stationary_point(centered):
    data = torch.tensor([[1, 1, 0, 0]] * 5 + [[0, 0, 1, 0]] * 4 + [[1, 0, 1, 1], [1, 1, 1, 1]], dtype=torch.float64)
    state, states, l1 = random_state(4, 2, 1, data), bits_of(torch.arange(16), 4).double(), 0.02
    state.weight.mul_(5)
    for _ in range(4000):
        chances, hidden = (
            (-free_energy(states, ops.Parameters(*state[:3]))).softmax(0),
            (states @ state.weight + state.hidden_bias).sigmoid(),
        )
        exact = (states.T @ (chances[:, None] * hidden), chances @ states, chances @ hidden)
        for average, value in zip(state[3:6], exact, strict=True):
            average.copy_(value)  # with beta = 0 the update takes these as they are
        positive = (data, (data @ state.weight + state.hidden_bias).sigmoid())
        weighted.apply_statistics(positive, positive, state, ops.UpdateRule(l1=l1, centered=centered), 1.0, 0.0)
    model = ops.Parameters(*(tensor.clone().requires_grad_() for tensor in state[:3]))
    objective = -free_energy(data, model).mean() - (-free_energy(states, model)).logsumexp(0)
    of_weight, *of_biases = torch.autograd.grad(objective, model)
    zero = state.weight == 0
    assert zero.any() and not zero.all()
    assert (of_weight - l1 * state.weight.sign())[~zero].abs().max() < 1e-4
    assert of_weight[zero].abs().max() <= l1
    assert torch.cat(of_biases).abs().max() < 1e-4


@pytest.fixture(scope="module")
def plain_fit(split):
    return BernoulliRBM(10, n_iter=50, random_state=0).fit(split[0])


@pytest.mark.parametrize(
    "setting",
    [
        {"beta": 0.5},
        {"beta": lambda done: 1 - 0.9 * done},
        {"l2": 1e-4},
        {"learning_rate": lambda done: 0.3 * (1 - done) ** 0.5},
        {"n_chains": 77},
        {"batch_size": 50},
        {"centered": False},
        {"chain_statistic": "sample"},
        {"n_temperatures": 4},
        {"gibbs_steps": 3},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_changes_the_fit_and_still_learns(split, plain_fit, setting):
    model = BernoulliRBM(10, n_iter=50, random_state=0, **setting).fit(split[0])
    assert np.abs(model.components_ - plain_fit.components_).max() > 0.01
    assert model.score(split[1]) > plain_fit.score(split[1]) - 0.7 > -20.5  # with no weights: -25


def test_the_rate_follows_its_schedule_and_l1_gives_exact_zeros(split):
    model = BernoulliRBM(8, learning_rate=lambda done: 0.2 if done < 0.5 else 0.1, l1=0.03, n_iter=4, random_state=0)
    assert model.fit(split[0]).history_["step_size"] == pytest.approx([0.2, 0.2, 0.1, 0.1])
    assert (model.components_ == 0).mean() > 0.3


def test_defaults_do_not_overfit_noise():
    train, test = np.random.default_rng(0).random((2, 100, 40)) < 0.5
    default, endless = (BernoulliRBM(16, n_iter=n_iter, random_state=0).fit(train) for n_iter in ("auto", 1000))
    assert endless.n_iter_ == 1000
    assert default.score(test) > 40 * np.log(0.5) - 1.5 > endless.score(test) + 2


def test_a_fit_that_its_prior_cannot_restrain_still_stops_early():
    rows = np.random.default_rng(0).random((260, 200)) < 0.5
    model = BernoulliRBM(128, random_state=0).fit(rows[:60])
    assert model.diagnostics_["l2"] > 0 and model.n_iter_ < 1000
    assert model.score(rows[60:]) > 200 * np.log(0.5) - 3


def test_a_whole_n_iter_runs_every_epoch_and_keeps_the_best_parameters():
    train, held = np.random.default_rng(0).random((2, 64, 30)) < 0.5
    kept, last = (BernoulliRBM(16, n_iter=600, l2=0, random_state=0).fit(train, validation=v) for v in (held, None))
    assert kept.n_iter_ == len(kept.history_["validation_score"]) == 600
    assert kept.score_samples(held).mean() == pytest.approx(max(kept.history_["validation_score"]), rel=1e-5)
    assert kept.score(held) > last.score(held) + 1


def test_rows_held_out_by_default_are_trained_on_in_the_end(monkeypatch):
    seen = set()
    spy_on_routes(monkeypatch, lambda job, arguments: job.operation == UPDATES and seen.update(arguments[1].tolist()))
    model = BernoulliRBM(16, random_state=0).fit(np.random.default_rng(0).random((100, 40)) < 0.5)
    assert "validation_score" in model.history_ and seen == set(range(100))


def test_a_stream_of_chunks_comes_within_a_fifth_of_fit(split):
    train, test, _ = split
    stream = BernoulliRBM(10, random_state=0)
    for chunk in np.array_split(train, 10) * 100:
        stream.partial_fit(chunk)
    baseline = BernoulliRBM.from_parameters(np.zeros((64, 1)), torch.tensor(train.mean(0)).logit(1e-3), [0]).score(test)
    assert stream.score(test) - baseline > 0.8 * (
        BernoulliRBM(10, n_iter=200, random_state=0).fit(train).score(test) - baseline
    )


def test_partial_fit_goes_on_from_given_parameters(split):
    fitted = BernoulliRBM(10, n_iter=60, random_state=0).fit(split[0])
    model = BernoulliRBM.from_parameters(
        fitted.components_.T, fitted.intercept_visible_, fitted.intercept_hidden_, random_state=0
    )
    assert model.partial_fit(split[0]).score(split[1]) > fitted.score(split[1]) - 1


def test_weights_are_the_distribution_that_it_learns():
    states, weights = bits_of(torch.arange(8), 3).numpy(), np.array([9, 1, 2, 0, 1, 3, 1, 7])
    model = BernoulliRBM(6, n_iter=1500, random_state=0).fit(
        np.tile(states, (16, 1)), sample_weight=np.tile(weights, 16)
    )
    np.testing.assert_allclose(np.exp(model.log_likelihood(states)), weights / weights.sum(), atol=0.04)


@given(st.integers(0, 10**6), st.integers(1, 5000), st.data())
def test_the_average_does_not_depend_on_where_launches_are_cut(start, length, data):
    end = start + length
    cut = data.draw(st.integers(start, end))
    whole = list(stretches(start, end, start, end))
    assert [look for look in (*stretches(start, cut, start, end), *stretches(cut, end, start, end)) if look[1]] == whole
    assert np.prod([1 - share for _, share in whole]) == pytest.approx((start / end) ** POWER)


def test_an_edit_between_chunks_is_not_lost_to_the_average(split):
    model = BernoulliRBM(4, random_state=0).partial_fit(split[0])
    model.intercept_visible_ = np.full(64, 9.0)
    assert model.partial_fit(split[0][:9]).intercept_visible_.min() > 8


def test_saturated_units_and_constant_features_are_reported(split):
    with pytest.warns(TrainingWarning) as caught:
        model = BernoulliRBM(10, learning_rate=300, centered=False, n_iter=5, random_state=0).fit(
            np.pad(split[0], ((0, 0), (0, 30)))
        )
    messages = " ".join(str(warning.message) for warning in caught)
    assert "saturated" in messages and "constant" in messages and "worse than predicting the mean" in messages
    assert set(range(64, 94)) <= set(model.diagnostics_["constant_features"])


def test_counts_as_weights_do_not_end_training_early():
    states = bits_of(torch.arange(64), 6).numpy()
    counts = np.rint(4000 / (1 + np.random.default_rng(0).permutation(64)) ** 1.5)
    counted, every = (
        BernoulliRBM(8, validation_fraction=f, random_state=0).fit(states, sample_weight=counts) for f in ("auto", 0)
    )
    assert counted.score(states, sample_weight=counts) > every.score(states, sample_weight=counts) - 0.1


def test_a_handful_of_rows_beats_independent_pixels(split):
    rates = (split[0][:25].sum(0) + 0.5) / 26
    model = BernoulliRBM(16, random_state=0).fit(split[0][:25])
    assert model.score(split[1]) > np.log(np.where(split[1], rates, 1 - rates)).sum(1).mean()


def test_reordered_and_pruned_units_stay_so(split):
    model = BernoulliRBM(6, n_iter=30, random_state=0).fit(split[0])
    for units in (slice(None, None, -1), slice(3)):
        model.components_, model.intercept_hidden_ = edited = model.components_[units], model.intercept_hidden_[units]
        model.set_params(n_components=len(edited[1])).partial_fit(split[0])
        assert np.corrcoef(model.components_.ravel(), edited[0].ravel())[0, 1] > 0.95
    model.components_ = model.components_.T
    with pytest.raises(ValueError, match="components_ must be"):
        model.sample()
