"""Finds an RBM's modes: the regions that Gibbs chains do not leave."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm.inference.annealing import Annealer
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.products import hidden_sums, visible_sums
from fastrbm.inference.sampling import Sampler, starting_points
from fastrbm.runtime.devices import upload
from fastrbm_kernels.precision import full_precision
from fastrbm_kernels.units import BERNOULLI

# The search starts from so many chains, trained or annealed; as many scouts; and up to twice as many given rows.
STARTS = 128
MOST_CELLS = 64
SHORT_ANNEALING, BURN_IN = 200, 30
LOOKS, SWEEPS_BETWEEN_LOOKS = 12, 5
# Regions are one mode if this share of the smaller one's chains cross to the other between two looks.
LEAST_MIXING = 0.02


class Modes(NamedTuple):
    """A state lies in the cell of its nearest centre, and a mode is the cells that chains soon pass between."""

    centres: Tensor  # (cells, visible)
    mode_of_cell: Tensor
    base_biases: Tensor  # (modes, visible + hidden): of independent units with each mode's means
    anchors: Tensor  # the states that the search ended in

    def of(self, visible: Tensor) -> Tensor:
        return self.mode_of_cell[_nearest(visible, self.centres)]


def unit_means(visible: Tensor, model: StochasticModel) -> Tensor:
    """For each state, the means of the visible and then the hidden units, with one sweep's noise left out."""
    parameters = model.parameters
    hidden = BERNOULLI.mean(hidden_sums(visible.to(parameters.weight.dtype), parameters))
    return torch.cat([model.units.mean(visible_sums(hidden, parameters)), hidden], 1)


def _nearest(states: Tensor, centres: Tensor) -> Tensor:
    return (states.to(centres.dtype) @ centres.T - centres.square().sum(1) / 2).argmax(1)


def _spread_out(points: Tensor, count: int) -> Tensor:
    """Each is the farthest from those before it, so that a mode with a single point still gets one."""
    distances = torch.cdist(points, points).cpu().numpy()
    chosen = [0]
    while len(chosen) < count and (gaps := distances[chosen].min(0)).max() > 0.5:
        chosen.append(int(gaps.argmax()))
    return points[upload(np.array(chosen), points.device)]


def _grouped(paths: np.ndarray, cells: int) -> np.ndarray:
    """Each cell's group, from the chains' cells at each look. The two groups that mix fastest join, while any do.

    A rare crossing must not join them: one base for both would lead annealing into only one.
    """
    moves = np.zeros((cells, cells))
    np.add.at(moves, (paths[:-1], paths[1:]), 1)
    moves += moves.T
    group_of_cell = np.arange(cells)
    while True:
        visits = moves.sum(1).clip(min=1)
        rates = np.triu(moves / np.minimum.outer(visits, visits), 1)
        if rates.max() < LEAST_MIXING:
            return group_of_cell
        kept, joining = np.unravel_index(rates.argmax(), rates.shape)
        group_of_cell[group_of_cell == joining] = kept
        for oriented in (moves, moves.T):
            oriented[kept] += oriented[joining]
            oriented[joining] = 0


def _starts(model: StochasticModel, rows: Tensor | None) -> Tensor:
    sampler, weight = Sampler(model, seed=2), model.parameters.weight
    coins = sampler.random.integers(2, size=(STARTS, weight.shape[1]), dtype=bool)
    starts = [sampler.visible_from(upload(coins, weight.device))]
    if model.chains is not None:
        starts.append(starting_points(model, STARTS, seed=0))
    else:  # scouts alone may all fall into the many shallow modes
        starts.append(Annealer(model, seed=0).forward(STARTS, SHORT_ANNEALING)[0])
    if rows is not None:
        starts.append(model.units.encode(rows))
    return torch.cat([states.to(model.units.state_type) for states in starts])


@full_precision()
def find_modes(model: StochasticModel, rows: Tensor | None = None) -> Modes:
    """It takes no seed, so that the result can be kept for later calls."""
    parameters, sampler = model.parameters, Sampler(model, seed=1, repeats=2 * LOOKS)
    visible = _starts(model, rows)

    def means_after(sweeps: int) -> Tensor:
        return model.units.mean(visible_sums(sampler.sweep(visible, sweeps).to(parameters.weight.dtype), parameters))

    sampler.sweep(visible, BURN_IN)
    # An average over time leaves out what varies inside a mode, by which a state could seem nearer to another's centre.
    means = torch.zeros_like(visible, dtype=parameters.weight.dtype)
    for _ in range(LOOKS):
        means += means_after(SWEEPS_BETWEEN_LOOKS) / LOOKS
    centres = _spread_out(means, MOST_CELLS)
    paths = [_nearest(means, centres)]
    both_layers = means.new_zeros(len(means), sum(parameters.weight.shape))
    for _ in range(LOOKS):
        means = means_after(SWEEPS_BETWEEN_LOOKS)
        paths.append(_nearest(means, centres))
        both_layers += unit_means(visible, model) / LOOKS
    cells = torch.stack(paths).cpu().numpy()

    group_of_cell = _grouped(cells, len(centres))
    # A group that every chain has left is no mode, and its states go to the nearest cell that remains.
    groups = np.unique(group_of_cell[cells[-1]])
    kept = np.isin(group_of_cell, groups)
    members = upload(group_of_cell[cells[-1]] == groups[:, None], means.device).to(means.dtype)
    return Modes(
        centres=centres[upload(np.flatnonzero(kept), means.device)],
        mode_of_cell=upload(np.searchsorted(groups, group_of_cell[kept]), means.device),
        base_biases=model.base_with(members @ both_layers / members.sum(1, keepdim=True)),
        anchors=visible.to(means.dtype),
    )
