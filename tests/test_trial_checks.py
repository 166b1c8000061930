"""The checks that every route must pass can fail: each of these small faults is found."""

import pytest
import torch
from route_support import CPU, SMALL_CARD, Place

from fastrbm_kernels import reference
from fastrbm_kernels.calls import PassesCall, StepsCall, SweepsCall, UpdatesCall
from fastrbm_kernels.routes import ReferenceRoute
from fastrbm_kernels.trial import checks

CALLS = {"passes": PassesCall, "steps": StepsCall, "sweeps": SweepsCall, "updates": UpdatesCall}


def leaves_the_last_column(call, run):
    before = call.state.weight[:, -1].clone()
    result = run(call)
    call.state.weight[:, -1] = before
    return result


def writes_past_the_end(call, run):
    bias = call.state.hidden_bias
    if bias.storage_offset():
        bias.as_strided((len(bias) + 1,), (1,))[-1] = 0
    return run(call)


def flips_one_state(call, run):
    result = run(call)
    states = call.hidden if isinstance(call, SweepsCall) else call.state.chains
    states[-1, -1] = ~states[-1, -1]
    return result


def races(call, run):
    result = run(call)
    call.state.weight[0, 0] += 1e-7 * torch.rand(()).add(1)
    return result


def after(change):
    def faulty(call, run):
        result = run(call)
        change(call, result)
        return result

    return faulty


FAULTS = {
    "a step a tenth too long": ("steps", {}, lambda call, run: run(call._replace(cooldown=1.1 * call.cooldown))),
    "a column that is not stepped": ("steps", {}, leaves_the_last_column),
    "a wrong slope": ("steps", {}, lambda call, run: run(call._replace(rule=call.rule._replace(negative_slope=0)))),
    "a write past a tensor": ("steps", {}, writes_past_the_end),
    "a write to the data": ("steps", {}, after(lambda call, _: call.data[0, :1].add_(1e-3))),
    "a NaN": ("steps", {}, after(lambda call, _: call.state.hidden_velocity[:1].fill_(torch.nan))),
    "a wrong log": ("steps", {}, after(lambda _, log: log[:, 0].mul_(1.1))),
    "a race in the last bits": ("steps", {}, races),
    "no sum over ranks": ("steps", {"distributed": True}, lambda call, run: run(call._replace(all_reduce=None))),
    "a wrong reconstruction": ("passes", {}, after(lambda _, passes: passes.reconstruction[-1].zero_())),
    "one wrong state": ("sweeps", {}, flips_one_state),
    "other chains' draws": ("sweeps", {}, lambda call, run: run(call._replace(first_chain=0))),
    "a draw number that stands still": ("sweeps", {}, lambda call, run: run(call._replace(rng=call.rng.clone()))),
    "probabilities read as ones": (
        "sweeps",
        {"dtype": torch.float32},
        lambda call, run: run(call._replace(visible=call.visible.ceil_())),
    ),
    "wrong log-weights": ("sweeps", {"tempered": True}, after(lambda _, log_weights: log_weights.mul_(1.002))),
    "one wrong persistent chain": ("updates", {}, flips_one_state),
    "a column that is not updated": ("updates", {}, leaves_the_last_column),
    "no centring": ("updates", {}, lambda call, run: run(call._replace(rule=call.rule._replace(centered=False)))),
    "no average": ("updates", {}, lambda call, run: run(call._replace(betas=torch.ones_like(call.betas)))),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(name):
    kind, options, faulty = FAULTS[name]
    job = Place(ReferenceRoute(), CPU, SMALL_CARD).job(kind, visible=200, hidden=300, rows=32, **options)
    right = getattr(reference, job.operation)
    checks.check(right, job)
    with pytest.raises(checks.Mismatch):
        checks.check(lambda *arguments: faulty(CALLS[kind](*arguments), lambda call: right(*call)), job)
