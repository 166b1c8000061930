"""Samples in which each mode has the share that the model gives it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastrbm.inference.annealing import Annealer, resampled
from fastrbm.inference.enumeration import is_enumerable
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import Modes
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.inference.strata import Runs, glanced_at, hopeful_shares, shares_of, strata_of, weighed_closely
from fastrbm.inference.sweeps import run_sweeps
from fastrbm.runtime.seeds import Purpose, generator, seed_from
from fastrbm_kernels.precision import full_precision

MOST_EXACT_UNITS = 20
DEFAULT_SWEEPS = 1000
SWEEPS_BETWEEN_JUMPS = 25
# The most sweeps of single chains that weigh the modes, and the largest error of their shares at which it is believed.
WEIGHING_SWEEPS, MOST_SHARE_ERROR = 10**6, 0.25
# Chains that run side by side hold at most this many values in a layer.
_VALUES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


def sweep_and_jump(sampler: Sampler, visible: Tensor, sweeps: int, modes: Modes) -> None:
    """Advances `visible` in place."""
    if len(modes.base_biases) == 1:
        sampler.sweep(visible, sweeps)
        return
    operation = sampler.choose(sampler.parameters, len(visible), visible.dtype, sweeps)
    starts = range(0, sweeps, SWEEPS_BETWEEN_JUMPS)
    jump = sampler.choose_jumps(len(visible), modes.anchors, len(starts))
    go_down = sampler.choose_way_down(len(visible), len(starts))
    for index in sampler.rounds(len(starts), visible, SWEEPS_BETWEEN_JUMPS):
        length = min(SWEEPS_BETWEEN_JUMPS, sweeps - starts[index])
        hidden = run_sweeps(operation, visible, sampler.parameters, sampler.rng, length)[0].bool()
        jump(hidden)
        visible.copy_(go_down(hidden))


def _weighed_modes(model: StochasticModel, modes: Modes, seed: int) -> list[Runs]:
    """Empty if there is one mode, or if the training chains know the shares better than annealing can tell them."""
    if len(modes.base_biases) == 1:
        return []
    strata = strata_of(model, modes, generator(seed, Purpose.ANNEAL))
    found = glanced_at(strata)
    found = weighed_closely(strata, found, hopeful_shares(found), WEIGHING_SWEEPS)
    if all(runs.log_mass == -math.inf for runs in found):
        return []
    shares = shares_of(found)
    error = (shares * (1 - shares) * [runs.error for runs in found]).sum()
    found = [runs for runs in found if runs.log_mass > -math.inf]
    return found if error <= MOST_SHARE_ERROR or model.chains is None else []


def _resampled(found: list[Runs], count: int, random: np.random.Generator) -> Tensor:
    log_weights = torch.cat([runs.log_weights.log_softmax(0) + runs.log_mass for runs in found])
    return resampled(torch.cat([runs.ends for runs in found]), log_weights, count, random)


@full_precision()
def sample(
    model: StochasticModel,
    find_modes: Callable[[], Modes],
    count: int,
    sweeps: int | None,
    temperatures: int,
    seed: int,
) -> Tensor:
    """Visible states on the host. They are exact if a layer is small and no way of sweeping was asked for."""
    weight = model.parameters.weight
    if is_enumerable(model, MOST_EXACT_UNITS) and sweeps is None and temperatures == 1:
        return Sampler(model, seed).exact(count).cpu()
    sweeps = sweeps or DEFAULT_SWEEPS
    at_once = max(_VALUES_AT_ONCE[weight.device.type] // (max(weight.shape) * temperatures), 16)
    starts = range(0, count, at_once)
    sampler = Sampler(model, seed, repeats=len(starts))
    modes = find_modes()
    found = _weighed_modes(model, modes, seed)
    parts = []
    for start in starts:
        size = min(at_once, count - start)
        if found:
            visible = _resampled(found, size, sampler.random)
        else:
            visible = starting_points(model, size, seed_from(sampler.random))
        if temperatures == 1:
            sweep_and_jump(sampler, visible, sweeps, modes)
        else:
            base_bias = Annealer(model, seed_from(sampler.random)).base_bias
            visible = sampler.tempered(visible, base_bias, sweeps, temperatures)
        parts.append(visible.cpu())
    return torch.cat(parts)
