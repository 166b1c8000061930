"""The Triton route's plans, and what its launches do whatever the kernel."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from kernel_support import ON_GPU, job_for, prepared, strict_launches
from torch.utils._pytree import tree_leaves, tree_map_only

from fastrbm_kernels.job import STEPS, SWEEPS, UPDATES, Card
from fastrbm_kernels.routes.triton import TritonRoute, schedule
from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial.checks import check_values, copied
from fastrbm_kernels.trial.problems import Maker

__all__ = ["strict_launches"]

JOBS = {
    "steps": job_for(STEPS, 5, 3, rows=4, rule=Rule()),
    "sweeps": job_for(SWEEPS, 5, 3, hidden_type=torch.bool, chains=4, tempered=True),
    "updates": job_for(UPDATES, 5, 3, hidden_type=torch.bool, rows=4, chains=4, rule=UpdateRule()),
}
H100, RTX_4090 = Card(90, 132, 232448), Card(89, 128, 101376)
interpreted_only = pytest.mark.skipif(not schedule.INTERPRETED.value, reason="it needs Triton's interpreter")


def small_call(job, steps=1):
    return Maker(job).call(steps, rows=4, chains=4)


def assert_same_bits(first, second):
    for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True):
        assert not isinstance(one, torch.Tensor) or torch.equal(one, other)


def test_importing_the_route_does_not_import_triton():
    code = "import sys, fastrbm_kernels.routes.triton; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("card", "rows", "units", "highest", "variants"),
    [
        (H100, 128, 500, False, ("small", "medium")),
        (H100, 1024, 500, False, ("medium", "small")),
        (H100, 2048, 500, False, ("medium", "large-tma", "large")),
        (H100, 8192, 4096, False, ("large-tma", "large", "medium")),
        (H100, 8192, 4096, True, ("medium", "small")),
        (RTX_4090, 8192, 4096, False, ("large", "medium")),
        (Card(80, 8, 56 * 1024), 8192, 4096, False, ("medium",)),
    ],
)
def test_variants_suit_the_job_and_the_card(card, rows, units, highest, variants):
    job = JOBS["steps"]._replace(card=card, rows=rows, visible=units, hidden=units, highest=highest)
    assert TritonRoute().refuses(job) is None
    assert TritonRoute().variants(job) == variants


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"weight_type": torch.float64}, "float32"),
        ({"visible": 2**23 + 1}, "units"),
        ({"rows": 2**31}, "rows"),
        ({"card": Card(80, 8, 24 * 1024)}, "shared memory"),
    ],
)
def test_refusals(change, reason):
    assert reason in TritonRoute().refuses(JOBS["steps"]._replace(**change))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "rows", "chains"), [("steps", 0, 0), ("updates", 0, 0), ("updates", 0, 4)])
def test_a_rank_without_work_takes_the_step_of_the_others(name, rows, chains):
    """The ranks have different grids, so some of the busy one's shares lie in slots that the idle one never fills."""
    job = JOBS[name]._replace(distributed=True)
    busy = small_call(job, steps=2)
    idle = copied(busy)._replace(order=busy.order[:rows])
    if name == "updates":
        idle = idle._replace(state=idle.state._replace(chains=idle.state.chains[:chains]))
    sent = []

    def add_the_busy_ranks(sums):
        sums += sent.pop(0)

    def as_if_joined(sums):  # an idle rank with the same chains doubles their sums, which leaves their means
        sent.append(sums.clone())

    prepared(job, "fused")(*busy._replace(all_reduce=as_if_joined))
    prepared(job, "one")(*idle._replace(all_reduce=add_the_busy_ranks))
    assert not sent
    torch.testing.assert_close(idle.state[:6], busy.state[:6], rtol=1e-5, atol=1e-7)
    assert not torch.equal(idle.state.weight, small_call(job).state.weight)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["steps", "updates"])
def test_tma_takes_ranks_with_no_rows(name):
    job = JOBS[name]._replace(distributed=True, highest=False)
    call = Maker(job).call(steps=1, rows=0, chains=0)
    start = copied(call.state)
    prepared(job, "one", "large-tma")(*call)
    assert_same_bits(call.state[:6], start[:6])


@pytest.mark.parametrize("name", ["steps", "updates"])
def test_a_rank_may_have_more_rows_than_its_job(name):
    job = JOBS[name]._replace(distributed=True)
    check_values(prepared(job, "one"), job, rows=70, chains=40)


@pytest.mark.parametrize("name", JOBS)
def test_misaligned_tensors_give_the_same_bits(name):
    def misaligned(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    operation = prepared(JOBS[name], "one")
    call = small_call(JOBS[name])
    shifted = tree_map_only(torch.Tensor, misaligned, call)
    assert_same_bits((operation(*call), call), (operation(*shifted), shifted))


@pytest.mark.parametrize("name", JOBS)
def test_a_launch_may_find_its_own_leavings_in_scratch_memory(name, monkeypatch):
    """As it does in each replay of a CUDA graph."""
    operation = prepared(JOBS[name])
    first, second = small_call(JOBS[name]), small_call(JOBS[name])
    new_call, scratches = operation.launcher.call, []

    def on_the_first_scratch(*arguments):
        call = new_call(*arguments)
        scratches.append(call.scratch)
        return call._replace(scratch=scratches[0])

    monkeypatch.setattr(operation.launcher, "call", on_the_first_scratch)
    result = operation(*first)
    assert scratches[0][:8].view(torch.int64)[0] == 0, "the gate must be shut again"
    assert_same_bits((result, first), (operation(*second), second))


def refuse_launches(operation, message, plain_too=False):
    """Returns a list that gets an entry for each refusal."""
    compile_binary, refusals = operation.launcher._compiled, []

    def refuse(*arguments):
        refusals.append(message)
        raise RuntimeError(message)

    operation.launcher._compiled = lambda example, cooperative: (
        refuse if cooperative or plain_too else compile_binary(example, cooperative)
    )
    return refusals


@pytest.mark.parametrize("reason", ["too many blocks in cooperative launch", "operation not supported"])
def test_a_refused_cooperative_launch_goes_phase_by_phase_to_the_same_bits(reason):
    job = JOBS["updates"]
    refused, allowed = prepared(job), prepared(job)
    refusals = refuse_launches(refused, f"Triton Error [CUDA]: {reason}")
    call, twin = small_call(job), small_call(job)
    for _ in range(2):
        assert_same_bits((refused(*call), call), (allowed(*twin), twin))
    assert len(refusals) == 1


@pytest.mark.parametrize(("message", "plain_too"), [("Triton Error [CUDA]: out of memory", True), ("a bug", False)])
def test_other_launch_errors_are_raised_and_change_nothing(message, plain_too):
    operation = prepared(JOBS["sweeps"])
    refuse_launches(operation, message, plain_too)
    with pytest.raises(RuntimeError, match=message[-5:]):
        operation(*small_call(JOBS["sweeps"]))
    assert operation.launcher.cooperative


@interpreted_only
def test_a_program_that_waits_too_long_traps(monkeypatch):
    """On a GPU this would end the CUDA context."""
    operation = prepared(JOBS["sweeps"])
    monkeypatch.setattr(operation.launcher, "patience", lambda rows, products: 0)
    with pytest.raises(Exception, match="the kernel trapped"):
        operation(*small_call(JOBS["sweeps"]))


@pytest.mark.skipif(ON_GPU, reason="it poses as two cards")
def test_launches_go_to_the_jobs_card_whichever_is_current(monkeypatch):
    operation = prepared(JOBS["sweeps"], "one")
    current, launched_on = [0], []

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    operation.launcher._card_index = 1
    operation.launcher._compiled = lambda example, cooperative: lambda *arguments: launched_on.append(current[-1])
    for _ in range(2):
        operation(*small_call(JOBS["sweeps"]))
    assert launched_on == [1, 1]
    assert current == [0]


@pytest.mark.parametrize("name", ["sweeps", "updates"])
def test_no_phase_after_the_first_touches_the_callers_draw_number(name, monkeypatch):
    """So no program can race with the one that advances it."""
    operation = prepared(JOBS[name], "phases")
    call, twin = small_call(JOBS[name]), small_call(JOBS[name])
    prepared(JOBS[name], "phases")(*twin)
    rng = call.rng if name == "sweeps" else call.state.rng
    launch, advanced = operation.launcher._launch, []

    def launch_then_spoil_the_draw_number(*arguments, **options):
        launch(*arguments, **options)
        advanced.append(int(rng[1]))
        rng[1] = 12345

    monkeypatch.setattr(operation.launcher, "_launch", launch_then_spoil_the_draw_number)
    operation(*call)
    assert set(advanced[1:]) == {12345}
    rng[1] = advanced[0]
    assert_same_bits(call, twin)
