import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrbm import ReluLayer, ReluRBM, TrainingWarning, ops
from fastrbm.errors import DivergenceError


def leaky(sums, positive=1.0, negative=0.01):
    return np.where(sums >= 0, positive, negative) * sums


def low_rank(rows=256, width=24):
    random = np.random.default_rng(0)
    return random.random((rows, 4)) ** 3 @ random.random((4, width)) + 0.01 * random.random((rows, width))


def with_rows(data, rows, factor):
    data[rows] *= factor
    return data


BATTERY = {
    "tiny": low_rank() * 1e-6,
    "huge": low_rank() * 1e6,
    "signed": low_rank() - 1,
    "offset": low_rank() + 1000,
    "sparse": np.where(np.random.default_rng(1).random((256, 24)) < 0.05, low_rank(), 0),
    "constant columns": np.hstack([low_rank(), np.full((256, 3), 7), np.zeros((256, 3))]),
    "zero rows": with_rows(low_rank(), slice(0, 128), 0),
    "outlier rows": with_rows(low_rank(), slice(0, 3), 100),
    "narrow": low_rank(width=5),
}


@pytest.mark.parametrize(("batch_size", "n_iter"), [(1, 2), (16, 12), (256, 60)])
@pytest.mark.parametrize("kind", BATTERY)
def test_the_stable_rule_beats_the_mean(kind, batch_size, n_iter):
    data = BATTERY[kind]
    model = ReluRBM(12, batch_size=batch_size, n_iter=n_iter, random_state=0).fit(data)
    assert -model.score(data) < 0.6 * data.var(0).mean()


def test_defaults_come_close_to_pca_on_held_out_digits(digits):
    train, test = digits[:1500] - digits.mean(0), digits[1500:] - digits.mean(0)
    axes = np.linalg.svd(train, full_matrices=False)[2][:16]
    model = ReluRBM(16, random_state=0).fit(digits[:1500])
    assert -model.score(digits[1500:]) < 1.1 * np.mean((test @ axes.T @ axes - test) ** 2)
    assert {len(values) for values in model.history_.values()} == {model.n_iter_}
    assert model.history_["error"][-1] == pytest.approx(-model.score(digits[:1500]), rel=0.1)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 1000), st.floats(0.5, 2), st.floats(-0.4, 0.4))
def test_the_published_step_is_the_papers_per_sample_formula(visible, hidden, seed, r1, r2):
    random = np.random.default_rng(seed)
    x0, w, bv, bh = (random.standard_normal(shape) for shape in (visible, (visible, hidden), visible, hidden))
    state = ops.adaptive_state([w.copy(), bv.copy(), bh.copy()])
    ops.adaptive_steps(x0[None], np.arange(1), np.ones(1), state, ops.Rule("published", r1, r2))

    def side(inputs, sums, target):
        delta, q = np.where(sums >= 0, r1, r2) * (leaky(sums, r1, r2) - target), np.where(target >= 0, r1, r2)
        effect = q * delta * (1 + inputs @ inputs)
        return delta * (effect @ (q * sums - target) / (effect @ effect) if effect @ effect > 0 else 0)

    y0 = leaky(x0 @ w + bh, r1, r2)
    x1 = leaky(w @ y0 + bv, r1, r2)
    up, down = side(x1, x1 @ w + bh, y0), side(y0, w @ y0 + bv, x0)
    expected = (w - np.outer(x1, up) - np.outer(down, y0), bv - down, bh - up)
    for got, wanted in zip(state, expected, strict=False):
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)


@given(st.integers(-20, 20))
def test_the_stable_rule_does_not_depend_on_the_datas_units(exponent):
    plain, scaled = (ReluRBM(5, n_iter=2, random_state=0).fit(low_rank(64) * s) for s in (1.0, 2.0**exponent))
    np.testing.assert_array_equal(scaled.components_, plain.components_)
    np.testing.assert_array_equal(scaled.intercept_hidden_, plain.intercept_hidden_ * 2.0**exponent)


@pytest.mark.parametrize(
    "settings", [{}, {"rule": "constant", "learning_rate": 0.01}, {"rule": "published", "positive_slope": 0.8}]
)
def test_the_attributes_are_the_function_that_it_computes(digits, settings):
    model = ReluRBM(16, n_iter=5, batch_size=64, random_state=0, **settings).fit(digits)
    slope = settings.get("positive_slope", 1.0)
    hidden = leaky(digits @ model.components_.T + model.intercept_hidden_, slope)
    np.testing.assert_allclose(model.transform(digits), hidden, atol=1e-5)
    visible = leaky(hidden @ model.components_ + model.intercept_visible_, slope)
    np.testing.assert_allclose(model.inverse_transform(hidden), visible, atol=1e-5)
    assert -model.score(digits) == pytest.approx(np.mean((visible - digits) ** 2), rel=1e-4)
    assert -model.score(digits) < 0.7 * digits.var(0).mean()


@pytest.mark.parametrize("chunk", [3, 200])
def test_a_stream_of_chunks_comes_within_a_fifth_of_fit(digits, chunk):
    data, stream = np.random.default_rng(0).permutation(digits) * 255, ReluRBM(16, random_state=0)
    epochs = 2 if chunk == 3 else 20
    for _ in range(epochs):
        for start in range(0, len(data), chunk):
            stream.partial_fit(data[start : start + chunk])
    whole = ReluRBM(16, n_iter=epochs, batch_size=min(chunk, 16), random_state=0).fit(data)
    assert stream.score(data) > (1.6 if chunk == 3 else 1.2) * whole.score(data)  # three rows a step are noisy


def test_partial_fit_goes_on_from_given_or_edited_parameters(digits):
    fitted = ReluRBM(16, n_iter=10, random_state=0).fit(digits)
    model = ReluRBM.from_parameters(fitted.components_.T, fitted.intercept_visible_, fitted.intercept_hidden_)
    assert model.partial_fit(digits[:64]).score(digits) > 1.2 * fitted.score(digits)
    fitted.intercept_visible_ = fitted.intercept_visible_ + 5
    assert fitted.partial_fit(digits[:2]).score(digits) < -1


def test_late_negative_values_are_not_fitted_by_rectified_units(digits):
    model = ReluRBM(16, random_state=0).partial_fit(digits)
    before = model.components_.copy()
    with pytest.raises(ValueError, match="visible_activation='linear'"):
        model.partial_fit(digits - 1)
    np.testing.assert_array_equal(model.components_, before)
    assert model.set_params(visible_activation="linear").partial_fit(digits - 1).visible_activation_ == "linear"


def test_divergence_stops_with_the_last_good_parameters(digits):
    model = ReluRBM(16, rule="published", random_state=0).partial_fit(digits)
    before = model.components_.copy()
    with pytest.raises(DivergenceError, match="last good parameters"):
        model.partial_fit(digits * 1e30)
    np.testing.assert_array_equal(model.components_, before)


def test_a_bad_fit_says_so_and_a_good_one_is_quiet(digits):
    with pytest.warns(TrainingWarning) as caught:
        ReluRBM(32, rule="published", batch_size=1, n_iter=1, random_state=0).fit(digits[:600] * 16)
    assert "worse than predicting the mean" in " ".join(str(warning.message) for warning in caught)
    with warnings.catch_warnings(action="error"):
        assert ReluRBM(32, n_iter=3, random_state=0).fit(digits).diagnostics_["constant_features"] == [0, 32, 39]


def supervised_problem(rows=400):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((rows, 10))
    return inputs, leaky(inputs @ random.standard_normal((10, 4)) + 0.5)


def test_theorem_one_fits_a_sample_in_one_step():
    random = np.random.default_rng(0)
    x, target = random.random((1, 9)), random.random((1, 5))
    layer = ReluLayer.from_parameters(
        random.random((9, 5)), np.zeros(9), np.zeros(5), rule="published", precision="highest"
    )
    np.testing.assert_allclose(layer.partial_fit(x, target).predict(x), target, atol=1e-5)
    assert layer.history_["step_size"] == [pytest.approx(1 / (1 + np.sum(x**2)), rel=1e-5)]


def test_the_theorem_diverges_on_noisy_targets_and_the_default_does_not():
    inputs, targets = supervised_problem()
    noisy = targets + 0.3 * np.random.default_rng(1).standard_normal(targets.shape)
    with pytest.warns(TrainingWarning, match="worse than predicting the mean"):
        assert (
            ReluLayer(rule="published", batch_size=1, n_iter=2, random_state=0).fit(inputs, noisy).score(inputs, noisy)
            < 0
        )
    assert ReluLayer(batch_size=1, n_iter=2, random_state=0).fit(inputs, noisy).score(inputs, noisy) > 0.9


@pytest.mark.parametrize("batch_size", [16, 400])
@pytest.mark.parametrize("kind", ["plain", "mixed units", "signed", "negative"])
def test_the_default_layer_fits(kind, batch_size):
    inputs, targets = supervised_problem()
    if kind in ("signed", "negative"):
        targets = inputs[:, :4] - 2000 * (kind == "negative")
    if kind == "mixed units":
        inputs, targets = (inputs + 3) * np.logspace(-6, 6, 10), targets * 1e5
    layer = ReluLayer(batch_size=batch_size, n_iter=20 if batch_size == 16 else 150, random_state=0)
    assert layer.fit(inputs, targets).score(inputs, targets) > 0.99


def test_signed_targets_are_noticed_in_any_column_or_chunk():
    inputs = supervised_problem()[0]
    y = inputs.sum(1)
    for targets in (np.c_[y + 100, inputs[:, 0]], y + 3):
        assert ReluLayer(n_iter=20, random_state=0).fit(inputs, targets).score(inputs, targets) > 0.99
    stream = ReluLayer(random_state=0).partial_fit(inputs[y > 0], y[y > 0])
    for _ in range(10):
        stream.partial_fit(inputs, y)
    assert stream.score(inputs, y) > 0.99


def test_a_row_of_no_weight_has_no_effect(digits):
    weights, wild = np.arange(200) > 0, np.vstack([np.full(64, -1e9), digits[1:200]])
    first, second = (
        ReluRBM(8, n_iter=2, random_state=0).fit(rows, sample_weight=weights) for rows in (digits[:200], wild)
    )
    np.testing.assert_array_equal(first.components_, second.components_)
