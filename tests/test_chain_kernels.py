import pytest
import torch
from kernel_support import DEVICE, GRIDS, in_float64, on_device, plan_for, relative_error, strict_launches

from fastrbm_kernels.reference import gibbs as gibbs_reference
from fastrbm_kernels.reference import weighted as weighted_reference
from fastrbm_kernels.reference.random import philox, philox_uniforms
from fastrbm_kernels.routes.triton import gibbs, plan, weighted
from fastrbm_kernels.state import Parameters, Tempering, UpdateRule, WeightedState

__all__ = ["strict_launches"]

SEED, DRAW = -(2**40) - 7, 2**32 - 1  # both words of the key matter, and the draw number carries


def model(visible, hidden):
    torch.manual_seed(visible)
    weight = (torch.randn(visible, hidden) * 3 / (visible + hidden) ** 0.5).half().float()
    return Parameters(weight, torch.randn(visible), torch.randn(hidden))


def sweep(start, parameters, sweeps, launch_plan, tempering=None, clamped=None, first_chain=0):
    visible, rng = start.to(DEVICE, copy=True), torch.tensor([SEED, DRAW], device=DEVICE)
    hidden = torch.full((len(start), len(parameters.hidden_bias)), 7, dtype=start.dtype, device=DEVICE)
    extras = (tempering and on_device(tempering), None if clamped is None else clamped.to(DEVICE), first_chain)
    log_weights = gibbs.gibbs_sweeps(visible, hidden, on_device(parameters), rng, sweeps, *extras, False, launch_plan)
    assert rng.tolist() == [SEED, DRAW + 2 * sweeps]
    return visible.cpu(), hidden.cpu(), log_weights.cpu()


def assert_drawn(states, logits, draw, first_chain=0):
    margin = logits.sigmoid() - philox_uniforms(SEED, draw, first_chain, logits)
    clear = margin.abs() > 1e-5
    assert clear.double().mean() > 0.99
    assert torch.equal(states.double()[clear], (margin > 0).double()[clear])


def test_philox_gives_its_published_test_vector():
    words = philox(0x299F31D0A4093822, [torch.tensor(w) for w in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)])
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("chains", "visible", "hidden"), [(1, 1, 1), (101, 37, 19), (20, 784, 500)])
def test_each_half_sweep_draws_the_reference_stream(chains, visible, hidden, grid):
    parameters = model(visible, hidden)
    weight, visible_bias, hidden_bias = in_float64(parameters)
    start = torch.rand(chains, visible) < 0.4
    v, h, _ = sweep(start, parameters, 1, plan_for(grid, chains, visible, hidden), first_chain=48)
    assert_drawn(h, start.double() @ weight + hidden_bias, DRAW, 48)
    assert_drawn(v, h.double() @ weight.T + visible_bias, DRAW + 1, 48)


@pytest.mark.parametrize(("grid", "tiles"), [("fused", plan.SMALL), ("fused", plan.MEDIUM), ("phases", plan.LARGE)])
def test_tempered_clamped_sweeps_match_the_reference(grid, tiles):
    parameters, start = model(70, 37), torch.rand(140, 70).half().float()
    tempering, clamped = Tempering(torch.rand(4, 140), torch.randn(70)), torch.rand(140, 70) < 0.3
    v, h, log_weights = sweep(start, parameters, 3, plan_for(grid, 140, 70, 37, tiles=tiles), tempering, clamped)
    expected_v, expected_h, rng = start.double(), torch.empty(140, 37), torch.tensor([SEED, DRAW])
    expected = gibbs_reference.gibbs_sweeps(
        expected_v, expected_h, in_float64(parameters), rng, 3, in_float64(tempering), clamped
    )
    same = (v == expected_v).all(1) & (h == expected_h).all(1)  # a near-tie may fork a chain
    assert same.sum() >= 138
    assert torch.equal(v[clamped], start[clamped])
    torch.testing.assert_close(log_weights[same], expected[same], rtol=0, atol=1e-4)


def test_chains_reach_the_enumerated_distribution():
    parameters, chains = model(3, 2), 1024
    v, _, _ = sweep(torch.zeros(chains, 3), parameters, 8, plan_for("one", chains, 3, 2, tiles=plan.LARGE))
    states = (torch.arange(8)[:, None] >> torch.arange(3) & 1).float()
    hidden_terms = torch.nn.functional.softplus(states @ parameters.weight + parameters.hidden_bias).sum(1)
    expected = chains * (states @ parameters.visible_bias + hidden_terms).softmax(0)
    counts = (v @ torch.tensor([1.0, 2, 4])).long().bincount(minlength=8)
    assert ((counts - expected) ** 2 / expected).sum() < 24.3  # chi-squared, 7 degrees of freedom, p = 0.001


def training_problem(rows, chains, visible, hidden):
    parameters, data = model(visible, hidden), torch.rand(rows + 2, visible)
    averages = [torch.rand(p.shape) * 0.3 for p in parameters]
    state = WeightedState(
        *parameters, *averages, data.mean(0), torch.rand(chains, hidden) < 0.5, torch.tensor([SEED, DRAW])
    )
    return data, torch.randperm(rows + 2)[:rows], state


def update(data, order, rates, betas, start, rule, highest, launch_plan, all_reduce=None):
    state, tensors = on_device(start), [t.to(DEVICE) for t in (data, order, rates, betas)]
    return state, weighted.weighted_updates(*tensors, state, rule, 0, all_reduce, highest, launch_plan)


def check_updates(
    rows, chains, steps, visible, hidden, rule, grid, highest=True, tiles=None, all_reduce=None, beta=0.7
):
    data, order, start = training_problem(rows, chains, visible, hidden)
    rates, betas, expected = torch.linspace(0.2, 0.1, steps), beta ** torch.arange(1.0, steps + 1), in_float64(start)
    weighted_reference.weighted_updates(data, order, rates, betas, expected, rule)
    launch_plan = plan_for(grid, max(rows, chains), visible, hidden, highest, tiles)
    got, applied = update(data, order, rates, betas, start, rule, highest, launch_plan, all_reduce)
    assert applied.all() and torch.equal(got.rng.cpu(), expected.rng)
    assert torch.equal(got.chains.cpu(), expected.chains)
    for name, value, wanted, before in zip(WeightedState._fields[:6], got, expected, start, strict=False):
        assert relative_error(value, wanted, before) < (1e-4 if highest else 3e-3), name
    return got


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    "rule",
    [UpdateRule(centered=False, sampled_hidden=True), UpdateRule(sweeps=2, l1=0.5, l2=0.1)],
    ids=["pcd", "priors"],
)
def test_updates_match_the_reference(rule, grid):
    got = check_updates(71, 70, 2, 37, 19, rule, grid)
    assert (got.weight == 0).any() == bool(rule.l1)


@pytest.mark.parametrize("centered", [False, True])
def test_beta_of_one_matches_the_references_factored_update(centered):
    check_updates(30, 20, 2, 37, 19, UpdateRule(centered=centered), "one", beta=1.0)


def test_one_unit_and_one_chain():
    check_updates(2, 1, 2, 1, 1, UpdateRule(), "fused")


def test_mnist_shape_in_low_precision():
    check_updates(20, 9, 1, 784, 500, UpdateRule(), "fused", highest=False)


@pytest.mark.parametrize("tiles", [plan.SMALL, plan.MEDIUM, plan.LARGE])
def test_every_tile_size(tiles):
    check_updates(140, 33, 1, 140, 70, UpdateRule(), "phases", highest=False, tiles=tiles)


def test_two_equal_ranks_give_the_update_of_one():
    check_updates(71, 33, 2, 37, 19, UpdateRule(l1=0.1), "phases", all_reduce=lambda tensor: tensor.mul_(2))


def test_one_launch_equals_two_bit_for_bit():
    data, order, start = training_problem(33, 20, 37, 19)
    rates, rest = torch.tensor([0.5, 0.4]), (UpdateRule(), False, plan_for("fused", 20, 37, 19))
    whole, _ = update(data, order, rates, rates, start, *rest)
    half, _ = update(data, order[:17], rates[:1], rates[:1], start, *rest)
    both, _ = update(data, order[17:], rates[1:], rates[1:], half, *rest)
    assert all(map(torch.equal, whole, both))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_outside_the_data_leaves_the_parameters():
    data, order, start = training_problem(8, 4, 5, 3)
    order[1] = 10**12
    got, applied = update(
        data, order, torch.ones(1), torch.ones(1), start, UpdateRule(), True, plan_for("one", 8, 5, 3)
    )
    assert not applied.any()
    assert all(torch.equal(after.cpu(), before) for after, before in zip(got[:6], start, strict=False))
