"""What every route must do. A route that is registered is tested here, with each job that it does not refuse."""

from importlib.util import find_spec

import pytest
import torch
from route_support import place_of
from torch.utils._pytree import tree_map_only

from fastrbm_kernels.calls import StepsCall
from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.routes import ROUTES
from fastrbm_kernels.state import Parameters, Rule, Tempering, UpdateRule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker

if find_spec("triton"):
    from kernel_support import strict_launches  # noqa: F401

POTTS = Mixed(groups=(21,) * 18)
MIXED = Mixed(gaussian=9, binary=11, groups=(1, 3, 3, 19))
MAIN_JOBS = {
    "step": {"kind": "steps"},
    "step of one row": {"kind": "steps", "rows": 1},
    "sweep": {"kind": "sweeps"},
    "update": {"kind": "updates"},
}
OTHER_JOBS = {
    "published step": {"kind": "steps", "rule": Rule("published"), "dtype": torch.uint8},
    "published step of one row": {"kind": "steps", "rule": Rule("published", linear_output=True), "rows": 1},
    "constant step": {"kind": "steps", "rule": Rule("constant", linear_output=True), "dtype": torch.bfloat16},
    "fp32 step": {"kind": "steps", "highest": True, "dtype": torch.float64},
    "float64 step": {"kind": "steps", "weight_type": torch.float64},
    "layer's step": {"kind": "steps", "target_type": torch.float16, "dtype": torch.bool},
    "published layer's step": {"kind": "steps", "target_type": torch.float32, "rule": Rule("published")},
    "ranks' step": {"kind": "steps", "distributed": True},
    "ranks' published step": {"kind": "steps", "distributed": True, "rule": Rule("published")},
    "passes": {"kind": "passes"},
    "published passes": {"kind": "passes", "rule": Rule("published"), "highest": True},
    "sweep from probabilities": {"kind": "sweeps", "dtype": torch.float32},
    "tempered sweep": {"kind": "sweeps", "tempered": True, "dtype": torch.float16},
    "clamped sweep": {"kind": "sweeps", "clamped": True, "dtype": torch.uint8},
    "fp32 tempered, clamped sweep": {"kind": "sweeps", "tempered": True, "clamped": True, "highest": True},
    "update with priors": {"kind": "updates", "rule": UpdateRule(3, l1=1, l2=1), "dtype": torch.bool, "chains": 40},
    "the paper's update": {"kind": "updates", "rule": UpdateRule(centered=False, sampled_hidden=True), "chains": 3},
    "fp32 update": {"kind": "updates", "highest": True, "dtype": torch.uint8},
    "jump": {"kind": "jumps", "chains": 150},
    "fp32 jump from bool anchors": {"kind": "jumps", "highest": True, "dtype": torch.bool, "rows": 130},
    "jump with known values": {"kind": "jumps", "clamped": True, "chains": 150},
    "Potts sweep": {"kind": "sweeps", "units": POTTS},
    "tempered Potts sweep": {"kind": "sweeps", "units": POTTS, "tempered": True},
    "mixed sweep": {"kind": "sweeps", "units": MIXED, "dtype": torch.float32},
    "tempered mixed sweep": {"kind": "sweeps", "units": MIXED, "dtype": torch.float32, "tempered": True},
    "clamped mixed sweep": {"kind": "sweeps", "units": MIXED, "dtype": torch.float32, "clamped": True},
    "Potts update": {"kind": "updates", "units": POTTS, "dtype": torch.uint8, "rule": UpdateRule(2)},
    "mixed update": {"kind": "updates", "units": MIXED, "rule": UpdateRule(2, l1=1, l2=1), "chains": 40},
    "update of many categories": {"kind": "updates", "units": Mixed(binary=1, groups=(2, 300))},
    "ranks' Potts update": {"kind": "updates", "units": POTTS, "distributed": True},
    "Gaussian update": {"kind": "updates", "units": Mixed(gaussian=70), "highest": True},
    "update with missing cells": {"kind": "updates", "fills": True},
    "Potts update with missing cells": {"kind": "updates", "units": POTTS, "fills": True, "dtype": torch.float16},
    "mixed update with missing cells": {"kind": "updates", "units": MIXED, "fills": True},
    "ranks' mixed update": {"kind": "updates", "units": MIXED, "fills": True, "distributed": True},
    "Potts jump": {"kind": "jumps", "units": POTTS, "chains": 150},
    "mixed jump": {"kind": "jumps", "units": MIXED, "chains": 150},
    "mixed jump with known values": {"kind": "jumps", "units": MIXED, "clamped": True, "chains": 150},
    "ranks' update": {"kind": "updates", "distributed": True, "rule": UpdateRule(l1=1)},
}
SHAPES = {"one unit": (1, 1, 2), "wide": (5, 130, 3), "tall, with many rows": (131, 3, 70)}
TRAINING = ["step", "step of one row", "update"]


@pytest.fixture(params=ROUTES, ids=lambda route: route.name)
def place(request):
    return place_of(request.param, request)


def first_operation(place, job):
    return place.route.prepare(job, place.variants(job)[0])


@pytest.mark.parametrize("name", MAIN_JOBS)
def test_every_variant_matches_float64_and_repeats(place, name):
    job = place.job(**MAIN_JOBS[name])
    for variant in place.variants(job):
        checks.check(place.route.prepare(job, variant), job)


@pytest.mark.parametrize("name", OTHER_JOBS)
def test_every_kind_of_job_matches_float64_and_repeats(place, name):
    job = place.job(**OTHER_JOBS[name])
    operation, sizes = first_operation(place, job), checks.checked_sizes(job)
    checks.check_values(operation, job, *sizes)
    checks.check_repeats(operation, job, *sizes, steps=2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["steps", "sweeps", "updates", "jumps"])
def test_awkward_shapes(place, kind, shape):
    visible, hidden, rows = SHAPES[shape]
    job = place.job(kind, visible, hidden, rows)
    operation = first_operation(place, job)
    checks.check_values(operation, job, rows * bool(job.rows), rows * bool(job.chains))


@pytest.mark.parametrize("name", ["step", "sweep", "update"])
def test_a_call_may_have_fewer_rows_and_chains_than_its_job(place, name):
    job = place.job(**MAIN_JOBS[name])
    checks.check_values(first_operation(place, job), job, min(job.rows, 1), min(job.chains, 1))


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def assert_same(first, second):
    for (name, tensor), (_, other) in zip(checks.named_tensors(first), checks.named_tensors(second), strict=True):
        assert torch.equal(tensor, other), name


@pytest.mark.parametrize("name", MAIN_JOBS)
def test_arguments_need_no_alignment(place, name):
    job = place.job(**MAIN_JOBS[name], visible=32, hidden=16)
    operation = first_operation(place, job)

    def on_misaligned_copies(*arguments):
        copies = tree_map_only(torch.Tensor, misaligned, arguments)
        result = operation(*copies)
        for (_, tensor), (_, copy) in zip(*map(checks.named_tensors, (arguments, copies)), strict=True):
            tensor.copy_(copy)
        return result

    checks.check_values(on_misaligned_copies, job, *checks.checked_sizes(job))


@pytest.mark.parametrize("layout", ["one for all chains", "transposed"])
def test_temperatures_may_have_any_strides(place, layout):
    job = place.job("sweeps", tempered=True)
    call, operation = Maker(job).call(2, 0, 20), first_operation(place, job)
    ladder, base_bias = call.tempering
    ladder = ladder[:, :1].expand(-1, 20) if layout == "one for all chains" else ladder.T.contiguous().T
    dense = checks.copied(call)._replace(tempering=Tempering(ladder.contiguous(), base_bias))
    strided = call._replace(tempering=Tempering(ladder, base_bias))
    assert torch.equal(operation(*strided), operation(*dense))
    assert_same(strided, dense)


def test_clamped_entries_keep_every_digit(place):
    job = place.job("sweeps", clamped=True, dtype=torch.float64)
    call = Maker(job).call(1, 0, 20)
    before = call.visible.div_(3).clone()
    first_operation(place, job)(*call)
    assert torch.equal(call.visible[call.clamped], before[call.clamped])
    assert set(call.visible[~call.clamped].tolist()) == {0, 1}


def parameters_of(call):
    """A refused update still moves the chains and the draw number."""
    return tuple(call.state if isinstance(call, StepsCall) else call.state[:7])


def was_applied(call, result):
    return result[:, 0].isfinite() if isinstance(call, StepsCall) else result


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["nan", "inf", "-inf", "negative index", "index past the end"])
@pytest.mark.parametrize("name", TRAINING)
def test_a_spoiled_batch_changes_no_parameter(place, name, fault):
    job = place.job(**MAIN_JOBS[name])
    call, operation = Maker(job).call(1, *checks.checked_sizes(job)), first_operation(place, job)
    before = checks.copied(parameters_of(call))
    if "index" in fault:
        call.order[-1:].fill_(-1 if fault == "negative index" else 2**32 + 1)
    else:
        call.data[int(call.order[-1]), -1:].fill_(float(fault))
    if "index" in fault and place.route.name == "cpu":
        with pytest.raises(IndexError):
            operation(*call)
    else:
        assert not was_applied(call, operation(*call)).any()
    assert_same(parameters_of(call), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TRAINING)
def test_training_goes_on_after_a_spoiled_batch(place, name):
    job = place.job(**MAIN_JOBS[name])
    rows, chains = checks.checked_sizes(job)
    call = Maker(job).call(3, rows, chains, ragged=False)
    call.order.clamp_(min=1)[rows : rows + 1].fill_(0)
    call.data[0].fill_(torch.nan)
    assert was_applied(call, first_operation(place, job)(*call)).tolist() == [True, False, True]
    assert all(tensor.isfinite().all() for tensor in parameters_of(call))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_past_fp16_never_leaves_a_parameter_that_is_not_finite(place):
    job = place.job("updates")
    call = Maker(job).call(1, *checks.checked_sizes(job))
    call.data[int(call.order[-1]), -1:].fill_(70_000)
    first_operation(place, job)(*call)
    assert all(tensor.isfinite().all() for tensor in parameters_of(call))


@pytest.mark.parametrize("kind", ["steps", "updates"])
def test_a_rank_with_no_rows_gets_the_others_step(place, kind):
    job = place.job(kind, distributed=True)
    busy, operation, messages = Maker(job).call(1, *checks.checked_sizes(job)), first_operation(place, job), []
    idle = checks.copied(busy)._replace(order=busy.order[:0], all_reduce=lambda sums: sums.add_(messages.pop(0)))
    if kind == "updates":
        idle = idle._replace(state=idle.state._replace(chains=idle.state.chains[:0]))
    result = operation(*busy._replace(all_reduce=lambda sums: messages.append(sums.clone())))
    assert was_applied(busy, result).all() and torch.equal(operation(*idle), result) and not messages
    assert_same(parameters_of(idle), parameters_of(busy))


def test_chains_reach_the_enumerated_distribution(place):
    job, chains = place.job("sweeps", 3, 2, rows=512), 512
    call = Maker(job, seed=1).call(8, 0, chains)
    first_operation(place, job)(*call)
    weight, visible_bias, hidden_bias = Parameters(*(tensor.cpu() for tensor in call.parameters))
    states = (torch.arange(8)[:, None] >> torch.arange(3) & 1).float()
    log_chances = states @ visible_bias + torch.nn.functional.softplus(states @ weight + hidden_bias).sum(1)
    expected = chains * log_chances.softmax(0)
    counts = (call.visible.cpu().long() << torch.arange(3)).sum(1).bincount(minlength=8)
    assert ((counts - expected) ** 2 / expected).sum() < 24.3  # chi-squared, 7 degrees of freedom, p = 0.001


def test_a_route_serves_some_main_job(place):
    """Or every test above would have been skipped."""
    assert any(not place.route.refuses(place.job(**options)) for options in MAIN_JOBS.values())
