"""Gibbs sweeps on a chosen route, in launches short enough for Ctrl-C."""

import torch
from torch import Tensor

from fastrbm.errors import check_choice
from fastrbm.ops import PRECISIONS
from fastrbm.ops.checks import MOST_ROWS, check_state
from fastrbm.runtime.pacing import paced, steps_between_waits
from fastrbm_kernels.job import Job, sweeps_job
from fastrbm_kernels.route import Operation
from fastrbm_kernels.state import Parameters, Tempering
from fastrbm_kernels.units import StochasticUnits


def checked_sweeps_job(
    parameters: Parameters,
    chains: int,
    dtype: torch.dtype,
    precision: str,
    *,
    tempered: bool = False,
    clamped: bool = False,
    units: StochasticUnits | None = None,
) -> Job:
    """A route checks nothing, so what no route can take is refused here. Both layers' states have `dtype`."""
    check_choice("precision", precision, PRECISIONS)
    check_state(Parameters, parameters)
    if chains > MOST_ROWS:
        raise ValueError(f"There can be at most {MOST_ROWS:,} chains, counting each temperature; got {chains:,}.")
    return sweeps_job(
        parameters.weight,
        visible_type=dtype,
        hidden_type=dtype,
        chains=chains,
        highest=precision == "highest",
        tempered=tempered,
        clamped=clamped,
        units=units,
    )


def run_sweeps(
    operation: Operation,
    visible: Tensor,
    parameters: Parameters,
    rng: Tensor,
    sweeps: int,
    *,
    tempering: Tempering | None = None,
    clamped: Tensor | None = None,
    first_chain: int = 0,
) -> tuple[Tensor, Tensor]:
    """Advances `visible` in place. Returns the hidden states and the log-weights, which are empty unless tempered."""
    weight = parameters.weight
    hidden = visible.new_empty(len(visible), weight.shape[1])
    length = steps_between_waits(weight.device, products=2, rows=len(visible), weights=weight.numel())
    log_weights = None
    for start in paced(range(0, sweeps, length), weight.device):
        count = min(length, sweeps - start)
        part = None
        if tempering is not None:
            part = Tempering(tempering.inverse_temperatures[start : start + count + 1], tempering.base_bias)
        gained = operation(visible, hidden, parameters, rng, count, part, clamped, first_chain)
        log_weights = gained if log_weights is None else log_weights + gained
    assert log_weights is not None
    return hidden, log_weights
