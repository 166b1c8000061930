import pytest
import torch
from kernel_support import GRIDS, job_for, prepared, strict_launches

from fastrbm_kernels.job import SWEEPS, UPDATES
from fastrbm_kernels.reference.random import philox
from fastrbm_kernels.state import UpdateRule
from fastrbm_kernels.trial.checks import check_repeats, check_values, copied
from fastrbm_kernels.trial.problems import Maker

__all__ = ["strict_launches"]

VARIANTS = ["medium", "large", "large-tma"]
PLAIN_PCD = UpdateRule(centered=False, sampled_hidden=True)
WITH_PRIORS = UpdateRule(sweeps=2, l1=0.5, l2=0.1)


def sweeps_job(chains, visible, hidden, state_type=torch.bool, **fields):
    return job_for(SWEEPS, visible, hidden, False, state_type, hidden_type=state_type, chains=chains, **fields)


def updates_job(rows, chains, visible, hidden, rule, **fields):
    return job_for(UPDATES, visible, hidden, hidden_type=torch.bool, rows=rows, chains=chains, rule=rule, **fields)


def check(job, grid="fused", variant="small"):
    check_values(prepared(job, grid, variant), job, job.rows, job.chains)


def test_philox_gives_its_published_test_vector():
    words = philox(0x299F31D0A4093822, [torch.tensor(w) for w in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)])
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("chains", "visible", "hidden"), [(1, 1, 1), (69, 37, 19)])
def test_sweeps_match_the_reference(chains, visible, hidden, grid):
    check(sweeps_job(chains, visible, hidden), grid)


@pytest.mark.parametrize("variant", ["small", *VARIANTS])
def test_tempered_clamped_sweeps_match_the_reference(variant):
    chains = 40 if variant == "small" else 140
    check(sweeps_job(chains, 70, 37, torch.float32, tempered=True, clamped=True), variant=variant)


def test_clamped_entries_keep_all_their_digits():
    job = sweeps_job(9, 20, 7, torch.float64, clamped=True)
    call = Maker(job).call(steps=1, rows=0, chains=9)
    start = call.visible.fill_(1 / 3).clone()
    prepared(job, "one")(*call)
    assert torch.equal(call.visible == start, call.clamped)


def test_chains_reach_the_enumerated_distribution():
    chains = 1024
    job = sweeps_job(chains, 3, 2)
    call = Maker(job).call(steps=8, rows=0, chains=chains)
    prepared(job, "one", "large")(*call)
    weight, visible_bias, hidden_bias = (tensor.cpu() for tensor in call.parameters)
    states = (torch.arange(8)[:, None] >> torch.arange(3) & 1).float()
    hidden_terms = torch.nn.functional.softplus(states @ weight + hidden_bias).sum(1)
    expected = chains * (states @ visible_bias + hidden_terms).softmax(0)
    counts = (call.visible.cpu() * torch.tensor([1, 2, 4])).sum(1).bincount(minlength=8)
    assert ((counts - expected) ** 2 / expected).sum() < 24.3  # chi-squared, 7 degrees of freedom, p = 0.001


@pytest.mark.parametrize(("rule", "grid"), [(PLAIN_PCD, "fused"), *((WITH_PRIORS, grid) for grid in GRIDS)])
def test_updates_match_the_reference(rule, grid):
    check(updates_job(35, 70, 37, 19, rule), grid)


def test_one_unit_and_one_chain():
    check(updates_job(2, 1, 1, 1, UpdateRule()))


def test_mnist_shape_in_low_precision():
    check(updates_job(20, 9, 784, 500, UpdateRule(), highest=False))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_updates(variant):
    check(updates_job(140, 33, 140, 70, UpdateRule(), highest=False), variant=variant)


@pytest.mark.parametrize("grid", ["phases", "fused"])
def test_ranks_match_the_reference(grid):
    check(updates_job(35, 33, 37, 19, WITH_PRIORS, distributed=True), grid)


@pytest.mark.parametrize("distributed", [False, True])
def test_one_launch_equals_several_bit_for_bit(distributed):
    job = updates_job(64, 32, 37, 19, UpdateRule(), highest=False, distributed=distributed)
    check_repeats(prepared(job), job, rows=33, chains=20, steps=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("value", "highest"),
    [(None, True), (torch.nan, False), (torch.inf, True), (-torch.inf, False), (7e4, False), (-3e38, True)],
)
def test_a_spoiled_batch_leaves_the_parameters(value, highest):
    """With no value, a row index lies outside the data."""
    job = updates_job(8, 4, 5, 3, UpdateRule(), highest=highest)
    call = Maker(job).call(steps=1, rows=8, chains=4)
    if value is None:
        call.order[1] = 10**12
    else:
        call.data[call.order[1], 2] = value
    start = copied(call.state)
    applied = prepared(job, "one")(*call)
    assert applied.tolist() == [False]
    assert all(map(torch.equal, call.state[:6], start[:6]))
