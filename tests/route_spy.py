"""Records the routes that fastrbm chooses, and holds every launch to the job that it was chosen for."""

from typing import Any, NamedTuple

import torch

from fastrbm_kernels import select
from fastrbm_kernels.job import JUMPS, STEPS, SWEEPS, UPDATES, Job


class Request(NamedTuple):
    job: Job
    planned_steps: int | None
    preferred: str | None
    gather: Any
    launches: list[int]  # the steps or sweeps of each


def _checked_steps(job, arguments):
    """The steps or sweeps in this launch."""
    for argument in arguments:
        for tensor in argument if isinstance(argument, tuple) else [argument]:
            assert not isinstance(tensor, torch.Tensor) or tensor.device == job.device
    if job.operation == SWEEPS:
        visible, hidden, _, _, sweeps, tempering, clamped, _ = arguments
        assert (visible.dtype, hidden.dtype) == (job.visible_type, job.hidden_type)
        assert visible.is_contiguous() and 0 < len(visible) <= job.chains
        assert (tempering is not None, clamped is not None) == (job.tempered, job.clamped)
        assert all(tensor.dtype == job.weight_type for tensor in tempering or ())
        return sweeps
    if job.operation == JUMPS:
        hidden, anchors, _, _, scouts, given, _ = arguments
        assert (anchors.dtype, hidden.dtype, given is not None) == (job.visible_type, torch.bool, job.clamped)
        assert hidden.is_contiguous() and len(hidden) <= job.chains and len(anchors) + scouts <= job.rows
        return 1
    if job.operation == STEPS:
        data, second_layer, order, schedule = arguments[:4]
    else:
        assert job.operation == UPDATES
        data, order, schedule, _, state = arguments[:5]
        second_layer = state.chains
        assert len(state.chains) <= job.chains
    assert data.dtype == job.visible_type and data.is_contiguous()
    assert getattr(second_layer, "dtype", None) == job.hidden_type
    assert order.dtype == torch.int64 and order.is_contiguous() and len(order) <= job.rows * len(schedule)
    assert schedule.dtype == job.weight_type and schedule.is_contiguous()
    assert (arguments[-1] is not None) == job.distributed
    return len(schedule)


def spy_on_routes(monkeypatch, before_launch=None):
    """Returns the list of requests, which grows.

    `before_launch` is called with the job and the arguments of each launch but a jump's.
    """
    requests = []
    choose = select.choose

    def spying_choose(job, planned_steps=None, preferred=None, **options):
        request = Request(job, planned_steps, preferred, options.get("gather"), launches=[])
        requests.append(request)
        choice = choose(job, planned_steps=planned_steps, preferred=preferred, **options)

        def run(*arguments):
            request.launches.append(_checked_steps(job, arguments))
            if before_launch is not None and job.operation != JUMPS:
                before_launch(job, arguments)
            return choice.run(*arguments)

        return choice._replace(run=run)

    monkeypatch.setattr(select, "choose", spying_choose)
    return requests
