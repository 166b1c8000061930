"""steps.cu and updates.cu against the float64 reference: on the GPU if there is one, and otherwise emulated."""

import math

import pytest
import torch
from cuda_emulator.places import place_within, prepared

from fastrbm_kernels import reference
from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import LOG_ERROR, LOG_STEPS, Rule, UpdateRule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker


def two_teams(request: pytest.FixtureRequest, kind: str, **options) -> tuple[Job, Operation]:
    """Two teams with a chunk each, whose last member has no hidden units, and a shard that is mostly padding."""
    job = place_within(request, multiprocessors=7).job(kind, 70, 19, rows=32, **options)
    operation = prepared(job, "rows16")
    constants = dict(operation.kernel.constants)
    assert (constants["TEAMS"], constants["MEMBERS"], constants["HIDDEN_SLICE"]) == (2, 3, 1)
    return job, operation


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 32])
@pytest.mark.parametrize(
    "rule",
    [
        Rule("stable"),
        Rule("stable", linear_output=True),
        Rule("constant", constant_step=1e-3),
        Rule("constant", constant_step=10.0),
        Rule("published", positive_slope=1.25, negative_slope=1.0),
    ],
    ids=["stable", "linear", "constant", "bounded", "published"],
)
def test_every_rule_with_any_rows_up_to_the_jobs(request: pytest.FixtureRequest, rule: Rule, rows: int) -> None:
    job, operation = two_teams(request, "steps", rule=rule)
    checks.check_values(operation, job._replace(rule=rule), rows, chains=0)


@pytest.mark.parametrize(("rows", "chains"), [(1, 32), (32, 1), (17, 16)])
@pytest.mark.parametrize(
    "rule",
    [UpdateRule(), UpdateRule(3, l1=0.05, l2=0.1), UpdateRule(2, centered=False, sampled_hidden=True)],
    ids=["plain", "priors", "the paper's"],
)
def test_every_update_with_any_rows_and_chains_up_to_the_jobs(
    request: pytest.FixtureRequest, rule: UpdateRule, rows: int, chains: int
) -> None:
    job, operation = two_teams(request, "updates", rule=rule)
    checks.check_values(operation, job._replace(rule=rule), rows, chains)


@pytest.mark.parametrize("kind", ["steps", "updates"])
def test_a_team_that_falls_idle_stays_in_step(request: pytest.FixtureRequest, kind: str) -> None:
    """The last batch has 16 rows, and the others 17."""
    job, operation = two_teams(request, kind)
    checks.check_repeats(operation, job, rows=17, chains=min(job.chains, 17), steps=3)


@pytest.mark.parametrize(("kind", "dtype"), [("steps", torch.bfloat16), ("updates", torch.uint8)])
def test_a_small_card_takes_the_rows_in_turns(request: pytest.FixtureRequest, kind: str, dtype: torch.dtype) -> None:
    place = place_within(request, multiprocessors=2, shared_memory=48_000)
    job = place.job(kind, 100, 90, rows=150, dtype=dtype)
    operation = prepared(job, "rows32")
    constants = dict(operation.kernel.constants)
    assert constants["TEAMS"] == 1 and constants["FACTOR_TILES"] < 150 / 16 and constants["VISIBLE_WARP_TILES"] > 1
    checks.check_values(operation, job, rows=150, chains=min(job.chains, 40))


def test_many_sweeps_go_to_the_resident_sampler(request: pytest.FixtureRequest) -> None:
    job = place_within(request, multiprocessors=3).job("updates", 37, 19, rows=8, chains=128, rule=UpdateRule(100))
    operation = prepared(job, "resident")
    for sweeps in (1, 3):
        checks.check_values(operation, job._replace(rule=UpdateRule(sweeps)), rows=8, chains=50)
    checks.check_repeats(operation, job, rows=8, chains=20, steps=2)


def test_a_long_launch_learns_as_the_reference_does(request: pytest.FixtureRequest) -> None:
    job, operation = two_teams(request, "steps")
    call = Maker(job).call(30, rows=16, chains=0)
    expected = reference.adaptive_steps(*checks.copied(call, torch.float64))[:, LOG_ERROR]
    errors = operation(*call)[:, LOG_ERROR]
    assert expected[-5:].mean() < 0.5 * expected[0]
    assert torch.allclose(errors.double(), expected, rtol=0.03)


def test_the_l1_prior_leaves_exact_zeros(request: pytest.FixtureRequest) -> None:
    job, operation = two_teams(request, "updates")
    call = Maker(job).call(1, rows=32, chains=32)._replace(rule=UpdateRule(l1=10.0))
    small = call.state.weight.abs() < 0.1
    operation(*call)
    assert small.any() and (call.state.weight[small] == 0).all() and call.state.weight.any()


@pytest.mark.parametrize(
    ("kind", "rule", "value"),
    [
        ("steps", Rule(), math.nan),
        ("steps", Rule(), 1e30),
        ("steps", Rule(), 1e12),  # the error is finite, but the gradient's length is not
        ("steps", Rule("constant"), 1e12),
        ("steps", Rule("published"), 1e12),
        ("updates", UpdateRule(), -math.inf),
        ("updates", UpdateRule(), 70_000),
    ],
)
def test_a_batch_that_overflows_changes_no_parameter(
    request: pytest.FixtureRequest, kind: str, rule: Rule | UpdateRule, value: float
) -> None:
    job, operation = two_teams(request, kind, rule=rule)
    call = Maker(job).call(1, rows=20, chains=min(job.chains, 20))
    call.data[call.order[-1], -1] = value
    got, log = checks.run_fenced(operation, call)
    assert all(map(torch.equal, got.state[:7], call.state[:7]))
    assert log[0, 0].isnan() if kind == "steps" else not log[0]


def test_a_skipped_step_leaves_nothing_behind(request: pytest.FixtureRequest) -> None:
    job, operation = two_teams(request, "steps")
    spoiled = Maker(job).call(3, rows=17, chains=0)
    kept = torch.cat([spoiled.order[:17], spoiled.order[34:]])
    clean = checks.copied(spoiled)._replace(order=kept, cooldown=spoiled.cooldown[[0, 2]])
    spoiled.order[33] = len(spoiled.data)
    assert torch.equal(operation(*spoiled)[[0, 2]], operation(*clean))
    assert all(map(torch.equal, spoiled.state, clean.state))


def test_a_perfect_reconstruction_takes_no_step(request: pytest.FixtureRequest) -> None:
    job, operation = two_teams(request, "steps")
    call = Maker(job).call(1, rows=20, chains=0)
    for tensor in (call.data, *call.state[1:-1]):
        tensor.zero_()
    got, log = checks.run_fenced(operation, call)
    assert log[0, LOG_STEPS] == 0 and torch.equal(got.state.weight, call.state.weight)


@pytest.mark.parametrize("rows", [1, 32])
def test_a_row_past_32_bit_offsets(request: pytest.FixtureRequest, rows: int) -> None:
    job = place_within(request, multiprocessors=7).job("steps", 70, 19, rows=rows, dtype=torch.uint8)
    operation = prepared(job, "sequential" if rows == 1 else "rows16")
    near = Maker(job).call(1, rows=1, chains=0)
    skipped = 2**31 // 70 + 1
    data = near.data.new_empty(skipped + len(near.data), 70)  # on a CPU, the pages before these rows stay untouched
    data[skipped:] = near.data
    far = checks.copied(near)._replace(data=data, order=near.order + skipped)
    assert torch.equal(operation(*far), operation(*near))
