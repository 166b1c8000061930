"""Gaussian and categorical units, and missing cells, against sums over every state."""

import itertools
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from route_support import place_of
from scipy.special import logsumexp, softmax
from scipy.stats import chisquare, kstest, norm

from fastrbm import BernoulliRBM
from fastrbm.inference import marginals, partition
from fastrbm.inference.imputation import Filler
from fastrbm.inference.likelihood import free_energy
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import find_modes
from fastrbm.inference.pseudo_likelihood import pseudo_likelihood
from fastrbm.inference.sampling import Sampler
from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.routes import ROUTES
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.trial.problems import Maker

if find_spec("triton"):
    from kernel_support import strict_launches  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
UNITS, HIDDEN, STEP = Mixed(gaussian=1, binary=1, groups=(3, 4)), 3, 0.02
# Every state, with the Gaussian column on a fine grid.
CODES = torch.tensor(list(itertools.product(np.arange(-9, 9, STEP), range(2), range(3), range(4))))


def small_model(hidden=HIDDEN, seed=0):
    random = torch.Generator().manual_seed(seed)
    weight, bias, hidden_bias = (
        torch.randn(shape, generator=random) for shape in ((UNITS.width, hidden), (10,), (hidden,))
    )
    bias[UNITS.squares] = 2.5
    weight = UNITS.centred(weight * (3 / hidden) ** 0.5)
    base_bias = torch.zeros(UNITS.width + hidden).index_fill_(0, torch.tensor([1]), 1)
    return StochasticModel(Parameters(weight, bias, hidden_bias), "highest", base_bias, units=UNITS)


def log_weights(model):
    """Of CODES, written out from the energy."""
    (weight, bias, hidden_bias), (x, binary, first, second) = (
        (p.double().numpy() for p in model.parameters),
        CODES.numpy().T,
    )
    linear = np.column_stack([x, 0 * x, binary, np.eye(3)[first.astype(int)], np.eye(4)[second.astype(int)]])
    return linear @ bias - bias[1] * x**2 / 2 + np.logaddexp(0, linear @ weight + hidden_bias).sum(1) + np.log(STEP)


def assert_distributed_as(states, chances):
    codes = UNITS.contract(states).cpu().numpy()
    table = chances.reshape(-1, 24)
    counts = np.bincount((codes[:, 1:] @ [12, 4, 1]).astype(int), minlength=24)
    expected, common = table.sum(0) * len(codes), table.sum(0) * len(codes) > 5
    pooled = [np.append(values[common], values[~common].sum() + 1) for values in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3
    grid = CODES[::24, 0].numpy() + STEP / 2
    assert kstest(codes[:, 0], lambda x: np.interp(x, grid, table.sum(1).cumsum())).pvalue > 1e-3


@given(gaussian=st.integers(0, 3), binary=st.integers(0, 3), groups=st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_columns_and_units_are_two_forms_of_one_state(gaussian, binary, groups):
    units, random = Mixed(gaussian, binary, tuple(groups)), np.random.default_rng(0)
    codes = random.integers((2,) * binary + units.groups, size=(6, len(units.sizes)))
    columns = torch.tensor(np.hstack([random.normal(size=(6, gaussian)), codes]))
    assert units.expand(columns).shape == (6, units.width)
    torch.testing.assert_close(units.contract(units.expand(columns)), columns)
    missing = torch.tensor(random.random(columns.shape) < 0.3)
    assert torch.equal(units.expand(columns.masked_fill(missing, torch.nan)).isnan(), units.over_units(missing))


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_each_routes_chains_reach_the_enumerated_distribution(route, request):
    place, model, chains = place_of(route, request), small_model(), 1024 if route.name == "triton" else 8192
    job = place.job("sweeps", hidden=HIDDEN, rows=chains, dtype=torch.float32, units=UNITS)
    operation = route.prepare(job, place.variants(job)[0])
    visible, hidden = (
        UNITS.expand(torch.zeros(chains, 4, device=place.device)),
        torch.zeros(chains, HIDDEN, device=place.device),
    )
    operation(
        visible, hidden, model.parameters.to(visible), torch.tensor([1, 0], device=place.device), 12, None, None, 0
    )
    assert_distributed_as(visible, softmax(log_weights(model)))


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
@pytest.mark.parametrize("code", [4, -1, 0.5, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fills", [False, True])
def test_a_code_that_its_column_lacks_spoils_the_batch(route, code, fills, request):
    place = place_of(route, request)
    job = place.job("updates", units=UNITS, fills=fills)
    call = Maker(job).call(1, 20, 20)
    before, call.data[int(call.order[0]), -1:] = call.state.weight.clone(), code
    assert not route.prepare(job, place.variants(job)[0])(*call).any() and torch.equal(call.state.weight, before)


def test_the_cpus_normal_quantiles_are_right_far_into_the_tails():
    model = StochasticModel(
        Parameters(torch.zeros(2, 1), torch.tensor([0.0, 1]), torch.zeros(1)), "auto", units=Mixed(1)
    )
    values = Sampler(model, seed=0).advanced(torch.zeros(400_000, 2), 1)[:, 0].numpy()
    assert kstest(values, norm.cdf).pvalue > 1e-3 and 8 <= (abs(values) > 4).sum() <= 50  # 25 are expected


def test_log_z_and_exact_samples():
    model = small_model()
    wanted = logsumexp(log_weights(model))
    assert partition.exact_log_partition(model).value == pytest.approx(wanted, abs=1e-6)
    annealed = partition.annealed_log_partition(model, find_modes(model), chains=256, steps=300, seed=0)
    assert annealed.lower < wanted < annealed.upper < annealed.lower + 0.3
    assert_distributed_as(Sampler(model, seed=0).exact(8192), softmax(log_weights(model)))


@pytest.mark.parametrize(("hidden", "tolerance"), [(HIDDEN, 1e-4), (40, 0.15)], ids=["exact", "sampled"])
@pytest.mark.parametrize("missing", [[0], [2], [0, 1, 3]])
def test_missing_cells_are_summed_out(hidden, tolerance, missing):
    model, row = small_model(hidden), CODES[11_111]
    known = [column for column in range(4) if column not in missing]
    agree = (CODES[:, known] == row[known]).all(1).numpy()
    weights = log_weights(model)[agree] - np.log(STEP) * (0 in known)
    holed = UNITS.expand(row.index_fill(0, torch.tensor(missing), torch.nan)[None].float())
    filler = Filler(Sampler(model, seed=0), find_modes(model).anchors, sweeps=100)
    assert -float(marginals.marginal_free_energy(holed, filler)) == pytest.approx(logsumexp(weights), abs=tolerance)
    means = torch.tensor(softmax(weights)) @ UNITS.expand(CODES[agree])
    filled = torch.where(holed.isnan(), filler.expected(holed, filler.visible_means), holed)[0].double()
    torch.testing.assert_close(filled, means, atol=0.05, rtol=0.05)


def test_the_pseudo_likelihood_is_the_sum_of_each_columns_conditional():
    model, row = small_model(), 11_111
    weights, wanted = log_weights(model), 0.0
    for column in range(4):
        others = [other for other in range(4) if other != column]
        agree = (CODES[:, others] == CODES[row, others]).all(1).numpy()
        wanted += weights[row] - logsumexp(weights[agree]) - np.log(STEP) * (column == 0)
    states = UNITS.expand(CODES[row : row + 1])
    assert float(pseudo_likelihood(states, model, most_columns=4)) == pytest.approx(wanted, abs=1e-3)
    assert -float(free_energy(states, model.parameters)) == pytest.approx(weights[row] - np.log(STEP))


def test_a_bernoulli_rbm_learns_from_rows_with_holes_and_never_takes_them_for_zeros():
    random = np.random.default_rng(0)
    whole = (np.repeat(random.random((600, 1)) < 0.7, 12, axis=1) ^ (random.random((600, 12)) < 0.05)).astype(
        np.float32
    )
    holed = np.where(random.random(whole.shape) < 0.4, np.nan, whole)
    model = BernoulliRBM(4, n_iter=150, random_state=0).fit(holed)
    assert model.sample(5000, random_state=0).mean() == pytest.approx(whole.mean(), abs=0.03)
    assert model.score(whole) > BernoulliRBM(4, n_iter=150, random_state=0).fit(whole).score(whole) - 0.1

    row = np.array([[1, 1, np.nan, 0, *[np.nan] * 2, *[1] * 6]])
    every = np.tile(row, (8, 1))
    every[:, np.isnan(row[0])] = list(itertools.product((0, 1), repeat=3))
    logs = model.log_likelihood(every)
    assert model.log_likelihood(row)[0] == pytest.approx(logsumexp(logs), abs=1e-5)
    np.testing.assert_allclose(model.transform(row)[0], softmax(logs) @ model.transform(every), atol=0.02)
    assert model.log_likelihood(np.full((1, 12), np.nan))[0] == pytest.approx(0, abs=1e-5)


def test_a_column_that_is_never_known_is_refused_by_a_fit_but_not_by_a_stream():
    rows = np.tile([1.0, np.nan, 0], (40, 1))
    with pytest.raises(ValueError, match="Every cell of column 1 is missing"):
        BernoulliRBM(2).fit(rows)
    assert np.isfinite(BernoulliRBM(2).partial_fit(rows).partial_fit(rows).partial_fit(np.eye(3)).components_).all()
