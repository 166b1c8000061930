"""resident.cu against the float64 reference: on the GPU if there is one, and otherwise emulated."""

import pytest
import torch
from cuda_emulator.places import ROUTE, place_within, prepared

from fastrbm_kernels.job import Job
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker

AWKWARD = 70, 37


def job_of(request: pytest.FixtureRequest, chains: int, shape: tuple[int, int] = AWKWARD, **limits: int) -> Job:
    return place_within(request, **limits).job("sweeps", *shape, rows=chains)


@pytest.mark.parametrize(
    ("chains", "shape", "multiprocessors", "hidden_type"),
    [(5, (805, 100), 13, torch.bfloat16), (17, (19, 1100), 3, torch.float32)],
)
def test_shapes_and_hidden_types(
    request: pytest.FixtureRequest, chains: int, shape: tuple[int, int], multiprocessors: int, hidden_type: torch.dtype
) -> None:
    job = job_of(request, chains, shape, multiprocessors=multiprocessors)._replace(hidden_type=hidden_type)
    checks.check_values(prepared(job, "resident"), job, rows=0, chains=chains)


# From one chain in a large team to crews that take several turns, with and without warps left over.
@pytest.mark.parametrize(("chains", "multiprocessors"), [(1, 8), (31, 2), (150, 2), (150, 7), (1100, 2), (2500, 5)])
def test_any_chain_count(request: pytest.FixtureRequest, chains: int, multiprocessors: int) -> None:
    job = job_of(request, chains, multiprocessors=multiprocessors, shared_memory=11_000)  # teams of 2 or more
    checks.check_values(prepared(job, "resident"), job, rows=0, chains=chains)


def test_many_sweeps_equal_single_ones_whatever_the_layout(request: pytest.FixtureRequest) -> None:
    together = prepared(job_of(request, 1100, multiprocessors=3, shared_memory=7_000), "resident")
    apart = prepared(job := job_of(request, 1100, multiprocessors=4), "resident")
    assert together.layout.members == 3 and together.layout.crews * 32 < 1100 and apart.layout.members == 1
    whole = Maker(job).call(3, rows=0, chains=1100)
    parts = checks.copied(whole)._replace(sweeps=1)
    together(*whole)
    for _ in range(3):
        apart(*parts)
    assert all(torch.equal(getattr(whole, name), getattr(parts, name)) for name in ("visible", "hidden", "rng"))


def test_extreme_logits_are_certain(request: pytest.FixtureRequest) -> None:
    job = job_of(request, 64, multiprocessors=2)
    call = Maker(job).call(1, rows=0, chains=64)
    for bias in call.parameters[1:]:
        bias.copy_(torch.where(bias > 0, 1e4, -1e4))
    prepared(job, "resident")(*call)
    assert (call.visible == (call.parameters.visible_bias > 0)).all()
    assert (call.hidden == (call.parameters.hidden_bias > 0)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_a_start_that_bits_may_not_hold_is_refused(request: pytest.FixtureRequest, dtype: torch.dtype) -> None:
    assert "bool" in ROUTE.refuses(job_of(request, 64)._replace(visible_type=dtype))
