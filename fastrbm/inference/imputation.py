"""Fills in missing cells, by Gibbs sweeps and jumps that keep the known ones."""

import torch
from torch import Tensor

from fastrbm.inference.jumps import Jumper
from fastrbm.inference.sampling import Sampler
from fastrbm.inference.sweeps import run_sweeps
from fastrbm.runtime.seeds import seed_from
from fastrbm_kernels.units import BERNOULLI

SWEEPS_BETWEEN_JUMPS = 2


def impute(rows: Tensor, sampler: Sampler, anchors: Tensor, sweeps: int, draw: bool) -> Tensor:
    """NaN entries become their probability given the rest, or with `draw` a sample."""
    result = rows.clone()
    incomplete = rows.isnan().any(1)
    partial_rows = rows[incomplete].float()
    if not len(partial_rows):
        return result
    copies = 1 if draw else min(max(512 // len(partial_rows), 4), 64)
    values = partial_rows.repeat(copies, 1)
    known = ~values.isnan()
    parameters = sampler.parameters
    jumper = Jumper(parameters, seed_from(sampler.random))
    given = jumper.given(values.nan_to_num_(), known, anchors)
    # Not bool: the known entries may be probabilities.
    visible = torch.where(known, values, given.log_chances.exp() @ anchors).contiguous()

    rounds = -(-sweeps // SWEEPS_BETWEEN_JUMPS)
    burn_in = rounds // 3
    operation = sampler.choose(parameters, visible, rounds * SWEEPS_BETWEEN_JUMPS, clamped=True)
    total = torch.zeros_like(visible)
    for index in sampler.rounds(rounds, visible, SWEEPS_BETWEEN_JUMPS):
        hidden = run_sweeps(operation, visible, parameters, sampler.rng, SWEEPS_BETWEEN_JUMPS, clamped=known)[0]
        jumper.jump(hidden, anchors, given=given)
        means = BERNOULLI.mean(parameters.visible_sums(hidden))
        visible = torch.where(known, values, jumper.sample(means))
        if index >= burn_in:
            total += means
    filled = visible if draw else total.view(copies, *partial_rows.shape).mean(0) / (rounds - burn_in)
    result[incomplete] = torch.where(partial_rows.isnan(), filled.to(rows.dtype), rows[incomplete])
    return result
