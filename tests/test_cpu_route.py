"""What the conformance tests leave of the CPU's kernels: every way to a product, threads, processors and the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from route_support import CPU, Place
from test_conformance import assert_same

from fastrbm import BernoulliRBM
from fastrbm.data import checks as data_checks
from fastrbm.data.sources import open_source
from fastrbm.errors import RouteWarning
from fastrbm_kernels import reference, select
from fastrbm_kernels.routes import cpu
from fastrbm_kernels.routes.cpu import compiler, team
from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker

PLACE = Place(cpu.CpuRoute(), CPU, None)
JOBS = {
    "step": {"kind": "steps"},
    "published step": {"kind": "steps", "rule": Rule("published"), "highest": True},
    "layer's step": {"kind": "steps", "target_type": torch.float32},
    "sweep": {"kind": "sweeps"},
    "tempered sweep": {"kind": "sweeps", "tempered": True},
    "update": {"kind": "updates", "rule": UpdateRule(2, l1=1, l2=1)},
    "update from bits": {"kind": "updates", "dtype": torch.bool},
    "jump": {"kind": "jumps"},
}


def operation_for(job):
    return PLACE.route.prepare(job, "")


@pytest.mark.parametrize("name", JOBS)
@given(st.integers(17, 600), st.integers(17, 300), st.integers(2, 300))
def test_any_shape_matches_float64(name, visible, hidden, rows):
    job = PLACE.job(**JOBS[name], visible=visible, hidden=hidden, rows=rows)
    checks.check_values(operation_for(job), job, rows * bool(job.rows), rows * bool(job.chains))


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from(["stable", "published"]), st.booleans())
def test_single_rows_of_any_shape_match_float64_in_fp32(visible, hidden, rule, supervised):
    targets = torch.float32 if supervised else None
    job = PLACE.job("steps", visible, hidden, rows=1, rule=Rule(rule), target_type=targets)
    checks.check_values(operation_for(job), job._replace(highest=True), 1, 0)


@pytest.mark.parametrize("fractional", [False, True])
@pytest.mark.parametrize("share", [0.0, 0.03, 0.5, 1.0])
def test_sparse_and_dense_batches_give_the_reference_update(share, fractional):
    """With a bias that settles every draw, so that no chain can fork."""
    job = PLACE.job("updates", 300, 150, rows=140)
    call = Maker(job).call(2, 140, 140)
    random = torch.Generator().manual_seed(0)
    call.data.copy_(torch.rand(call.data.shape, generator=random) < share).mul_(0.3 if fractional else 1)
    call.state.visible_bias.copy_(torch.where(torch.rand(300, generator=random) < share, 50, -50))
    start, wanted = call.state.weight.clone(), checks.copied(call, torch.float64)
    reference.weighted_updates(*wanted)
    operation_for(job)(*call)
    assert (call.state.weight - wanted.state.weight).norm() < 4e-3 * (wanted.state.weight - start).norm()


def test_sweeps_of_any_weights_do_not_depend_on_how_they_are_split():
    """Sums that follow the states' changes are exact."""
    job = PLACE.job("sweeps", 200, 150, rows=64)
    whole = Maker(job).call(70, 0, 64)
    whole.parameters.weight.mul_(2.345678)
    parts = checks.copied(whole)._replace(sweeps=1)
    operation_for(job)(*whole)
    for _ in range(70):
        operation_for(job)(*parts)
    assert_same(whole, parts)


@pytest.mark.skipif(not compiler.HAS_FP16, reason="fp32 sums depend on how the chains are grouped")
@pytest.mark.parametrize("name", JOBS)
def test_threads_change_no_bit(name, monkeypatch):
    job = PLACE.job(**JOBS[name], visible=210, hidden=140, rows=150)
    monkeypatch.setattr(team, "LEAST_OF_A_CALL", 1)
    calls = []
    for threads in (1, 2, 5, 3):
        if threads == 3:  # as where PyTorch's own threads cannot be reached
            monkeypatch.setattr(team, "_openmp_team", lambda: None)
        monkeypatch.setattr(team, "threads_for", lambda _, threads=threads: threads)
        call = Maker(job).call(6, 150 * bool(job.rows), 150 * bool(job.chains))
        calls.append((call, operation_for(job)(*call)))
    for other in calls[1:]:
        assert_same(calls[0], other)


def test_large_work_takes_the_threads_that_pytorch_may_use_and_small_work_one(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    assert [team.threads_for(work) for work in (10**5, 10**8)] == [1, 6]


def test_fits_in_several_threads_at_once_do_not_disturb_each_other(binary_digits):
    def weights(_):
        return BernoulliRBM(40, n_iter=3, random_state=0, device="cpu").fit(binary_digits[:, 1:]).components_

    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(found, weights(0)) for found in pool.map(weights, range(3)))


@pytest.mark.parametrize("dtype", [bool, np.float32, np.float64])
def test_the_scan_of_large_data_gives_the_sums_of_small_data(dtype, monkeypatch):
    random = np.random.default_rng(0)
    source, weights = open_source((1e3 * random.random((700, 900)).round(1)).astype(dtype)), random.random(700)
    plain = data_checks.Scan(source, CPU, weights, "X")
    monkeypatch.setattr(data_checks, "_FEWEST_VALUES_FOR_A_KERNEL", 0)
    fast = data_checks.Scan(source, CPU, weights, "X")
    torch.testing.assert_close((fast.total, fast.squares), (plain.total, plain.squares), rtol=1e-11, atol=1e-8)
    assert data_checks.same_data(fast.fingerprint, plain.fingerprint)


def double(values):
    for place in range(len(values)):
        values[place] *= 2


def doubled():
    """By a kernel that knows nothing of any earlier one."""
    values, kernel = np.ones(3), compiler.Kernel(double)
    kernel(values)
    assert values.tolist() == [2, 2, 2]
    return kernel


def test_compiled_code_is_kept_and_a_damaged_cache_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRBM_CACHE", str(tmp_path))
    assert not doubled().compiled.stats.cache_hits
    assert doubled().compiled.stats.cache_hits
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert not doubled().compiled.stats.cache_hits
    doubled()
    assert doubled().compiled.stats.cache_hits


def test_kernels_run_where_nothing_can_be_written(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "makedirs", refuse)
    kernel = doubled()
    assert kernel.compiled is kernel.uncached


def test_the_reference_serves_with_a_warning_if_numba_cannot_be_loaded(binary_digits, monkeypatch):
    def broken(name):
        raise ImportError("Numba needs an older NumPy")

    monkeypatch.setattr(cpu, "import_module", broken)
    select.forget()
    try:
        with pytest.warns(RouteWarning, match="older NumPy"):
            assert BernoulliRBM(4, n_iter=1, device="cpu").fit(binary_digits[:, 1:]).route_ == "reference"
    finally:
        select.forget()


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in compiler._FEATURES, reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("nehalem", "+sse4.2")])
def test_the_kernels_are_right_on_older_processors(name, features):
    variables = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    files = [Path(__file__), Path(__file__).with_name("test_conformance.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", "cpu and not fp32 and not published", *files]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.parametrize("start", [1.0, 0.25])
def test_chains_of_floats_give_the_reference_update(start):
    job = PLACE.job("updates")._replace(hidden_type=torch.float32)
    call = Maker(job).call(1, 20, 20)
    call.state.chains.round_().mul_(start)
    wanted = checks.copied(call)
    reference.weighted_updates(*wanted)
    operation_for(job)(*call)
    torch.testing.assert_close(tuple(call.state), tuple(wanted.state), atol=1e-3, rtol=0)


def test_a_bad_index_is_an_error_in_float64_too():
    job = PLACE.job("steps", weight_type=torch.float64)
    call = Maker(job).call(1, 20, 0)
    with pytest.raises(IndexError, match="order holds"):
        select.choose(job).run(*call._replace(order=call.order - 99))
