"""Fills in missing cells, by Gibbs sweeps and jumps that keep the known ones."""

import torch
from torch import Tensor

from fastrbm.inference.products import visible_sums
from fastrbm.inference.sampling import Sampler
from fastrbm.inference.sweeps import run_sweeps
from fastrbm_kernels.state import Given, Parameters
from fastrbm_kernels.units import BERNOULLI

SWEEPS_BETWEEN_JUMPS = 2


def _given(values: Tensor, known: Tensor, anchors: Tensor, parameters: Parameters) -> Given:
    """Anchors that agree with a chain's known values are proposed from more often."""
    logits = parameters.visible_sums(BERNOULLI.mean(parameters.hidden_sums(anchors)))
    agreement = values @ logits.T - known.to(logits.dtype) @ BERNOULLI.log_normaliser(logits).T
    return Given(values, known, (agreement / 2).log_softmax(1))  # halved, since one anchor is surer than its whole mode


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
    given = _given(values.nan_to_num_(), known, anchors, parameters)
    visible = BERNOULLI.encode(given.log_chances.exp() @ anchors)
    if torch.equal(values, values.round()):  # bool states are faster, but cannot hold probabilities
        visible, values = visible.bool(), values.bool()
    visible = torch.where(known, values, visible)

    chains, rounds = len(visible), -(-sweeps // SWEEPS_BETWEEN_JUMPS)
    burn_in = rounds // 3
    operation = sampler.choose(parameters, chains, visible.dtype, rounds * SWEEPS_BETWEEN_JUMPS, clamped=True)
    jump, go_down = sampler.choose_jumps(chains, anchors, rounds, given), sampler.choose_way_down(chains, rounds)
    total = torch.zeros_like(given.values)
    for index in sampler.rounds(rounds, visible, SWEEPS_BETWEEN_JUMPS):
        hidden = run_sweeps(operation, visible, parameters, sampler.rng, SWEEPS_BETWEEN_JUMPS, clamped=known)[0].bool()
        jump(hidden)
        visible = torch.where(known, values, go_down(hidden))
        if index >= burn_in and not draw:
            total += BERNOULLI.mean(visible_sums(hidden.to(total.dtype), parameters))
    filled = visible if draw else total.view(copies, *partial_rows.shape).mean(0) / (rounds - burn_in)
    result[incomplete] = torch.where(partial_rows.isnan(), filled.to(rows.dtype), rows[incomplete])
    return result
