"""Shifts a trained RBM's visible bias, so that each of its modes has the share that it has in the data.

Where a wide hidden layer holds many nats inside each mode, jumps are refused and the gradient knows nothing of the
shares. Annealing still measures them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from torch import Tensor
from torch.nn.functional import one_hot

from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import MOST_CELLS, STARTS, Modes, find_modes, unit_means
from fastrbm.inference.strata import Runs, glanced_at, hopeful_shares, shares_of, strata_of, weighed_closely
from fastrbm.learners.learner import Run
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm.runtime.trees import map_tensors
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits

# The most that a round of annealing adds to the work of training. A fine round may take more where jumps are refused.
_ROUGH_SHARE, _FINE_SHARE, _FINE_SHARE_WITHOUT_JUMPS = 0.01, 0.04, 0.15
_MOST_ROUNDS = 8
# A shift that gains a row more nats than this is large enough to make new modes, so they are sought again.
_LARGE_GAIN = 0.05
# That search also starts from so many of each mode's heaviest runs.
_HEAVY_RUNS = 4
# A shift is made only if it gains this many times what the annealing's own error would lose.
_SIGNIFICANCE = 2.0
# Added to each unit's variance inside the modes, since a large shift would wake a unit that never changes.
_LEAST_VARIANCE = 0.01
# So many rows show what a mode's states are like. A stray is less like them than the usual spread and this many nats.
_FEWEST_ROWS, _STRAY_MARGIN = 8, 10.0


class _Survey(NamedTuple):
    modes: Modes
    data_shares: np.ndarray
    least_likeness: Tensor  # for each mode, of a state that is no stray


def _survey(model: StochasticModel, run: Run, found: list[Runs]) -> _Survey:
    data, rows = run.data, run.data.probe(run.timeline)[0]
    heavy = [runs.ends[runs.log_weights.topk(_HEAVY_RUNS).indices].to(rows.dtype) for runs in found]
    own_modes = map_tensors(Tensor.cpu, find_modes(model, torch.cat([rows[: 2 * STARTS], *heavy])))
    modes = map_tensors(lambda tensor: tensor.to(data.device), data.ranks.gather(own_modes)[0])
    count = len(modes.base_biases)
    least_likeness = rows.new_full((count,), -math.inf)
    if count == 1:
        return _Survey(modes, np.ones(1), least_likeness)

    means, mode_of_row = unit_means(rows, model), modes.of(rows)
    for number in range(count):
        if len(own := means[mode_of_row == number]) >= _FEWEST_ROWS:
            modes.base_biases[number] = model.base_with(own.mean(0))
            likeness = own @ modes.base_biases[number]
            usual = likeness.median()
            least_likeness[number] = usual - 2 * (usual - likeness.quantile(0.1)) - _STRAY_MARGIN
    data_shares = data.mean_of(lambda chunk: one_hot(modes.of(chunk), count), run.timeline.seed)
    return _Survey(modes, data_shares.cpu().numpy(), least_likeness)


def _parts(model: StochasticModel, found: list[Runs], survey: _Survey) -> Iterator[tuple[Runs, float, np.ndarray]]:
    """Each with its share of the data, and its visible means.

    A model has too many mixtures of its modes for the search to find. Runs that end in one are parted from the rest.
    """
    for runs, share, least in zip(found, survey.data_shares, survey.least_likeness, strict=True):
        means = unit_means(runs.ends, model)
        strays = means @ runs.stratum.annealer.base_bias < least
        own = runs.only(~strays)
        # If too few are left to weigh, the whole mode would be taken for a stray, and removed.
        for part, part_share in [(own, share), (runs.only(strays), 0.0)] if own.doubt < 1 else [(runs, share)]:
            if part.log_mass > -math.inf:
                visible_means = means[part.log_weights > -math.inf, : len(model.parameters.weight)].mean(0)
                yield part, part_share, visible_means.double().cpu().numpy()


def best_shift(
    log_masses: np.ndarray, means: np.ndarray, shares: np.ndarray, units: StochasticUnits = BERNOULLI
) -> tuple[np.ndarray, float]:
    """The shift of the bias that most raises the likelihood, to second order, and its gain in nats.

    A shift adds its product with a mode's means to the mode's log mass, and costs half its variance inside the modes.
    """
    deviations = np.sqrt(shares @ units.variance(torch.from_numpy(means)).numpy() + _LEAST_VARIANCE)
    deviations[units.squares] = np.inf  # a precision must stay within its bounds
    left, lengths, axes = np.linalg.svd((means - shares @ means) / deviations, full_matrices=False)
    effects = left * lengths

    def loss(amounts: np.ndarray) -> tuple[float, np.ndarray]:
        log_shares = log_softmax(log_masses + effects @ amounts)
        return amounts @ amounts / 2 - shares @ log_shares, amounts - (shares - np.exp(log_shares)) @ effects

    best = minimize(loss, np.zeros(len(lengths)), jac=True)
    return best.x @ axes / deviations, loss(0 * best.x)[0] - best.fun


def _shift(model: StochasticModel, found: list[Runs], survey: _Survey) -> tuple[np.ndarray, float]:
    """`best_shift`, or none if the annealing was too rough to act on."""
    no_shift = np.zeros(len(model.parameters.weight)), 0.0
    parts = list(_parts(model, found, survey))
    if sum(share for runs, share, _ in parts if runs.doubt < 1) < 0.5:
        return no_shift
    log_masses, doubts = np.array([(runs.log_mass, runs.doubt) for runs, _, _ in parts]).T
    shares, means = np.array([share for _, share, _ in parts]), np.stack([means for _, _, means in parts])
    # Annealing seldom finds much more mass than there is, so even a rough estimate can show that a mode has too much.
    usable = (doubts < 1) | (softmax(log_masses) > shares)
    shift, gain = best_shift(log_masses[usable], means[usable], shares[usable] / shares[usable].sum(), model.units)
    return (shift, gain) if gain > _SIGNIFICANCE * shares[usable] @ doubts[usable].clip(max=1) / 2 else no_shift


def worth_balancing(updates: int, parameters: Parameters) -> bool:
    """The search for modes costs about 150 updates, which only for a small model is next to no time."""
    return updates >= (50 if parameters.weight.numel() <= 2**18 else 1000)


def balanced(model: StochasticModel, run: Run, work: float, jumps_serve: bool) -> Parameters:
    """All ranks call this, and get the same result. `work` is the training's, in sweeps of single chains."""
    # A search that finds very many modes has missed others, and then jumps know the shares better.
    most_modes = MOST_CELLS // 2 if jumps_serve else MOST_CELLS
    fine_share = _FINE_SHARE if jumps_serve else _FINE_SHARE_WITHOUT_JUMPS
    seeds, gain = generator(run.timeline.seed, Purpose.BALANCE), math.inf
    found: list[Runs] = []
    for _ in range(_MOST_ROUNDS):
        is_rough = gain > _LARGE_GAIN
        if is_rough:
            survey = _survey(model, run, found)
            if not 1 < len(survey.data_shares) <= most_modes:
                break
        strata = strata_of(model, survey.modes, seeds)
        found = glanced_at(strata) if is_rough else found
        shares = np.maximum(survey.data_shares, hopeful_shares(found) if is_rough else shares_of(found))
        found = weighed_closely(strata, found, shares, work * (_ROUGH_SHARE if is_rough else fine_share))
        shift, gain = run.data.ranks.gather(_shift(model, found, survey))[0]
        bias = model.parameters.visible_bias
        model = model._replace(
            parameters=model.parameters._replace(visible_bias=bias + torch.from_numpy(shift).to(bias))
        )
        if not is_rough and gain <= _LARGE_GAIN:
            break
    return model.parameters
