"""Each mode gets its share in training, and samples, log Z and imputation are those of the model as it is."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import chisquare

from fastrbm import BernoulliRBM, load
from fastrbm.inference.enumeration import bits_of
from fastrbm_kernels.reference import mode_jumps
from fastrbm_kernels.state import Given, Parameters

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
RANDOM = np.random.default_rng(0)
PATTERNS = RANDOM.random((3, 90)) < 0.5
ROWS = PATTERNS[RANDOM.choice(3, 1280, p=[0.7, 0.25, 0.05])] ^ (RANDOM.random((1280, 90)) < 0.05)
SHORT = {"n_components": 8, "n_iter": 100, "random_state": 0}


def shares(rows):
    return np.bincount((rows[:, None] != PATTERNS).sum(2).argmin(1), minlength=3) / len(rows)


def distance(first, second):
    return np.abs(first - second).sum() / 2


def own_shares(model):
    """With so few units and no `n_steps`, samples are exact."""
    return shares(model.sample(20_000, random_state=0))


def hidden_states(count):
    return bits_of(torch.arange(2**count), count).double().numpy()


def hidden_chances(weight, visible_bias, hidden_bias, row):
    """P(h | the cells of the row that are not NaN), and the visible sums of each h."""
    hidden = hidden_states(len(hidden_bias))
    sums = hidden @ weight.T + visible_bias
    return softmax(hidden @ hidden_bias + np.where(np.isnan(row), np.logaddexp(0, sums), row * sums).sum(1)), sums


def parameters_of(model):
    return model.components_.T, model.intercept_visible_, model.intercept_hidden_


@pytest.fixture(scope="module")
def fitted():
    return BernoulliRBM(**SHORT).fit(ROWS)


@pytest.fixture(scope="module")
def lopsided():
    """Its chains sit where the data are, and its mass does not."""
    return BernoulliRBM(jumps=False, **SHORT).fit(ROWS)


@given(st.integers(0, 99), st.booleans())
def test_a_jump_leaves_the_distribution_as_it_is(seed, clamp):
    random, chains = np.random.default_rng(seed), 20_000
    arrays = [0.7 * random.standard_normal(shape) for shape in ((4, 3), 4, 3)]
    row = np.array([1, np.nan, 0.3, np.nan]) if clamp else np.full(4, np.nan)
    chances = hidden_chances(*arrays, row)[0]
    hidden = bits_of(torch.tensor(random.choice(8, chains, p=chances)), 3).bool()
    before = hidden.clone()

    parameters, anchors = Parameters(*map(torch.tensor, arrays)), torch.tensor(random.random((3, 4)))
    rows, rng = torch.tensor(row).expand(chains, 4), torch.tensor([seed, 0])
    known = Given(rows.nan_to_num(), ~rows.isnan(), torch.tensor([0.6, 0.3, 0.1]).log().expand(chains, 3))
    for _ in range(3):
        mode_jumps(hidden, anchors, parameters, rng, scouts=0 if clamp else 2, given=known if clamp else None)
    counts = np.bincount(hidden.numpy() @ [1, 2, 4], minlength=8)
    assert chisquare(counts, chains * chances).pvalue > 1e-4
    assert (hidden != before).any(1).double().mean() > 0.1


def test_a_default_fit_gives_each_mode_its_share(fitted, lopsided):
    assert distance(own_shares(fitted), shares(ROWS)) < 0.04
    assert distance(own_shares(lopsided), shares(ROWS)) > 0.25
    assert fitted.diagnostics_["jump_acceptance"] > 0.3 and "jump_acceptance" not in lopsided.diagnostics_


@pytest.mark.parametrize("setting", [{"validation_fraction": 0.2}, {"l1": 1e-4}], ids=str)
def test_the_shares_are_right_with_other_settings(setting):
    assert distance(own_shares(BernoulliRBM(**SHORT, **setting).fit(ROWS)), shares(ROWS)) < 0.08


def test_a_stream_goes_on_from_the_settled_parameters(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    model = load(tmp_path / "model").set_params(learning_rate=1e-9, averaging=True).partial_fit(ROWS)
    np.testing.assert_allclose(model.components_, fitted.components_, atol=1e-6)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name", ["fitted", "lopsided"])
def test_chains_and_annealing_tell_the_truth_about_a_model(name, bare, request):
    trained = request.getfixturevalue(name)
    model = BernoulliRBM.from_parameters(*parameters_of(trained), random_state=0) if bare else trained
    assert distance(shares(model.sample(2000, n_steps=100, random_state=0)), own_shares(model)) < 0.04
    exact, annealed = model.log_partition().value, model.log_partition("annealed", n_steps=1000)
    assert annealed.lower <= exact <= annealed.upper and annealed.value == pytest.approx(exact, abs=0.2)


def test_anchors_lead_to_a_narrow_mode():
    """Only a state near the pattern turns the one live unit on, and that mode has 95% of the mass."""
    pattern = np.arange(200) % 2
    weight = np.zeros((200, 22))
    weight[:, 0] = 8 * (2 * pattern - 1)
    on = np.logaddexp(0, weight[:, 0]).sum() - 200 * np.log(2)
    model = BernoulliRBM.from_parameters(weight, np.zeros(200), np.r_[3 - on, np.zeros(21)], random_state=0)
    truth = 221 * np.log(2) + np.logaddexp(0, 3)
    assert model.log_partition("annealed", anchors=pattern[None]).value == pytest.approx(truth, abs=0.2)
    assert (model.sample(500, n_steps=50) == pattern).all(1).mean() == pytest.approx(
        expit(3) * expit(8) ** 200, abs=0.06
    )
    with pytest.raises(ValueError, match="features"):
        model.sample(anchors=ROWS)


@pytest.mark.parametrize("known", [0, 2, 40])
def test_imputation_weighs_the_modes_that_fit_the_known_cells(fitted, known):
    rows = np.where(np.arange(90) < known, ROWS[:20], np.nan)
    posteriors = [hidden_chances(*parameters_of(fitted), row) for row in rows]
    exact = np.stack([chances @ expit(sums) for chances, sums in posteriors])
    assert np.abs(fitted.impute(rows, random_state=0) - exact)[:, known:].max() < 0.1


def test_tempered_chains_cannot_jump():
    with pytest.raises(ValueError, match="cannot jump"):
        BernoulliRBM(jumps=True, n_temperatures=3).fit(ROWS)
