"""sequential.cu against the float64 reference: on the GPU if there is one, and otherwise emulated."""

import math

import pytest
import torch
from cuda_emulator.places import place_within, prepared

from fastrbm_kernels import reference
from fastrbm_kernels.calls import StepsCall
from fastrbm_kernels.job import Job
from fastrbm_kernels.state import LOG_ERROR, LOG_STEPS, Rule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker

TOLERANCE = 5e-5  # of the update, not of the weights
RULES = {
    "published": Rule("published"),
    "published, other slopes": Rule("published", positive_slope=0.7, negative_slope=0.3),
    "published, linear": Rule("published", positive_slope=2, negative_slope=0.5, linear_output=True),
    "stable": Rule("stable"),
    "stable, linear": Rule("stable", negative_slope=0.2, linear_output=True),
    "constant": Rule("constant", constant_step=1e-3),
    "constant, bounded": Rule("constant", constant_step=10.0),
}


def job_of(request: pytest.FixtureRequest, rule: str, visible: int = 70, hidden: int = 203, **options) -> Job:
    """By default two blocks, the second not full, each with several slots of columns and a warp of mostly padding."""
    return place_within(request).job("steps", visible, hidden, rows=1, highest=True, rule=RULES[rule], **options)


def call_of(job: Job, rule: str, steps: int) -> StepsCall:
    """On nine rows, with a scale for each column."""
    call = Maker(job).call(steps, rows=7, chains=0, ragged=False)
    return call._replace(order=call.order[:steps], rule=RULES[rule])


def check_against_reference(job: Job, call: StepsCall) -> torch.Tensor:
    expected = checks.copied(call, torch.float64)
    expected_log = reference.adaptive_steps(*expected)
    got, log = checks.run_fenced(prepared(job, "sequential"), call)
    assert torch.equal(log[:, LOG_ERROR].isfinite(), expected_log[:, LOG_ERROR].isfinite())
    taken = log[:, LOG_ERROR].isfinite()
    assert ((log - expected_log)[taken].norm(dim=0) <= TOLERANCE * expected_log[taken].norm(dim=0)).all()
    for name, start, actual, wanted in zip(call.state._fields, call.state, got.state, expected.state, strict=True):
        assert (actual - wanted).norm() <= TOLERANCE * (wanted - start).norm(), name
    return log


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_matches_the_reference(request: pytest.FixtureRequest, rule: str) -> None:
    job = job_of(request, rule)
    check_against_reference(job, call_of(job, rule, steps=4))


# The last has blocks whose share of the reconstruction is all padding, which no thread sends.
@pytest.mark.parametrize(
    ("visible", "hidden", "dtype", "rule"),
    [(784, 500, torch.uint8, "stable"), (20, 1000, torch.float16, "stable, linear")],
)
def test_large_clusters(
    request: pytest.FixtureRequest, visible: int, hidden: int, dtype: torch.dtype, rule: str
) -> None:
    job = job_of(request, rule, visible, hidden, dtype=dtype)
    check_against_reference(job, call_of(job, rule, steps=4))


def test_a_long_launch_stays_with_the_reference(request: pytest.FixtureRequest) -> None:
    job = job_of(request, "stable")
    call = Maker(job).call(1, rows=200, chains=0)
    check_against_reference(job, call._replace(cooldown=call.cooldown.repeat(200)))


@pytest.mark.parametrize("rule", ["published", "stable", "constant"])
def test_bad_rows_and_indices_are_logged_and_skipped(request: pytest.FixtureRequest, rule: str) -> None:
    job = job_of(request, rule)
    call = call_of(job, rule, steps=7)
    call.data[0, -1] = math.nan
    call.order.copy_(torch.tensor([-1, 3, 0, len(call.data), 5, 2**32 + 1, 2**62]))
    log = check_against_reference(job, call)
    assert log[:, LOG_ERROR].isfinite().tolist() == [False, True, False, False, True, False, False]


@pytest.mark.parametrize("value", [math.inf, 1e30, 1e12])
def test_a_step_whose_sums_overflow_changes_nothing(request: pytest.FixtureRequest, value: float) -> None:
    job = job_of(request, "stable")
    call = call_of(job, "stable", steps=2)
    call.data.fill_(value)
    got, _ = checks.run_fenced(prepared(job, "sequential"), call)
    assert all(map(torch.equal, got.state, call.state))


@pytest.mark.parametrize("rule", ["published", "stable"])
def test_a_perfect_reconstruction_takes_no_step(request: pytest.FixtureRequest, rule: str) -> None:
    job = job_of(request, rule)
    call = call_of(job, rule, steps=1)
    for tensor in (call.data, *call.state[1:-1]):
        tensor.zero_()
    got, log = checks.run_fenced(prepared(job, "sequential"), call)
    assert log[0, LOG_STEPS] == 0 and torch.equal(got.state.weight, call.state.weight)


def test_split_launches_repeat_one_launch_bit_for_bit(request: pytest.FixtureRequest) -> None:
    job = job_of(request, "stable")
    checks.check_repeats(prepared(job, "sequential"), job, rows=1, chains=0)
