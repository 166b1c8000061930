"""Each row's sum of log P(one column | the rest): a score that needs no log Z. It works in the rows' type."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm.data.sources import CHUNK_VALUES
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.products import hidden_sums, visible_sums
from fastrbm_kernels.mixed import MOST_PRECISION, Mixed
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI

# A Gaussian column is integrated over so many points, this far apart.
_GRID_POINTS, _GRID_STEP = 33, 0.3
_HIGHEST_LOG_DENSITY = math.log(MOST_PRECISION / (2 * math.pi)) / 2
_MEAN_FIELD_ROUNDS = 5


class _Alternatives(NamedTuple):
    """What each column could hold, as (columns, alternatives): a value for one of its units, and its log-measure."""

    units: Tensor
    values: Tensor
    log_measures: Tensor
    is_categorical: Tensor


def alternatives_of(units: object) -> int:
    """The most that one column has. A score costs a pass over the hidden units for each."""
    return max(_GRID_POINTS * bool(units.gaussian), *units.groups, 2) if isinstance(units, Mixed) else 2


@lru_cache(maxsize=8)
def _alternatives(units: Mixed, device: torch.device) -> _Alternatives:
    gaussian, sizes = units.gaussian, torch.tensor(units.sizes, dtype=torch.int64, device="cpu")
    first = torch.cat([torch.arange(gaussian, device="cpu"), 2 * gaussian + sizes.cumsum(0) - sizes])[:, None]
    column = torch.arange(units.columns, device="cpu")[:, None]
    is_gaussian, is_categorical = column < gaussian, column >= gaussian + units.binary
    counts = torch.tensor([_GRID_POINTS] * gaussian + [2] * units.binary + list(units.groups), device="cpu")[:, None]
    choice = torch.arange(alternatives_of(units), device="cpu")
    found = _Alternatives(
        units=first + is_categorical * choice.minimum(counts - 1),
        values=torch.where(
            is_gaussian, (choice - _GRID_POINTS // 2) * _GRID_STEP, torch.where(is_categorical, 1, choice)
        ),
        log_measures=torch.where(choice < counts, is_gaussian * math.log(_GRID_STEP), -math.inf),
        is_categorical=is_categorical[:, 0],
    )
    return _Alternatives._make(tensor.to(device) for tensor in found)


def _whole_sums(bits: Tensor, numbers: Tensor) -> Tensor:
    """bits @ numbers, for numbers under 2 ** 16. A byte at a time, fp32 adds them exactly in all but huge layers."""
    dtype = torch.float32 if len(numbers) <= 2**16 else torch.float64
    high, low = (torch.stack([numbers >> 8, numbers & 255]).to(dtype) @ bits.view(torch.uint8).to(dtype).T).long()
    return high * 256 + low


def _chosen_columns(visible: Tensor, columns: int, count: int) -> Tensor:
    """Evenly spaced ones. A hash of the row picks the first, so that its score depends on nothing else."""
    scatter = torch.arange(1, visible.shape[1] + 1, device=visible.device).square() * 40503 % 65521
    first = _whole_sums(visible > 0.5, scatter)[:, None]
    return (first + torch.arange(count, device=visible.device) * columns // count) % columns


def _binary_scores(visible: Tensor, parameters: Parameters, chosen: Tensor) -> Tensor:
    """From the log-odds of each row with one unit flipped, against the row as it is."""
    weight, log_normaliser = parameters.weight, BERNOULLI.log_normaliser
    sums = hidden_sums(visible, parameters)
    flips = 1 - 2 * visible.gather(1, chosen)
    log_odds = flips * parameters.visible_bias[chosen] - log_normaliser(sums).sum(1, keepdim=True)
    at_once = max(CHUNK_VALUES[weight.device.type] // sums.numel(), 1)
    for part, signs, odds in zip(*(tensor.split(at_once, 1) for tensor in (chosen, flips, log_odds)), strict=True):
        odds += log_normaliser(weight[part].mul_(signs[:, :, None]).add_(sums[:, None, :])).sum(2)
    return -log_normaliser(log_odds)


def _mixed_scores(visible: Tensor, parameters: Parameters, units: Mixed, chosen: Tensor) -> Tensor:
    (weight, bias, _), table = parameters, _alternatives(units, visible.device)
    sums = hidden_sums(visible, parameters)
    rows = torch.arange(len(visible), device=visible.device).repeat_interleave(chosen.shape[1])
    columns, scores = chosen.flatten(), []
    codes = units.contract(visible).gather(1, chosen).flatten()
    at_once = max(CHUNK_VALUES[weight.device.type] // (table.units.shape[1] * weight.shape[1]), 1)
    for row, column, code in zip(*(tensor.split(at_once) for tensor in (rows, columns, codes)), strict=True):
        # The column's own state comes first, and then its alternatives.
        is_categorical, is_gaussian = table.is_categorical[column], column < units.gaussian
        own_unit = table.units[column, 0] + torch.where(is_categorical, code, 0).long()
        unit = torch.cat([own_unit[:, None], table.units[column]], 1)
        value = torch.cat([torch.where(is_categorical, 1, code)[:, None], table.values[column].to(code.dtype)], 1)
        inputs = weight[unit].mul_(value[:, :, None])
        precision = is_gaussian * bias[is_gaussian * (units.gaussian + column)]
        logits = BERNOULLI.log_normaliser(inputs.add_((sums[row] - inputs[:, 0])[:, None])).sum(2)
        logits += value * (bias[unit] - precision[:, None] * value / 2)
        score = logits[:, 0] - (logits[:, 1:] + table.log_measures[column]).logsumexp(1)
        scores.append(score.clamp_(max=_HIGHEST_LOG_DENSITY))  # which only a value beyond the grid can pass
    return torch.cat(scores).view_as(chosen)


def _completed(rows: Tensor, missing: Tensor, model: StochasticModel) -> Tensor:
    """With each missing cell's mean under a mean field."""
    parameters = model.parameters.to(rows)
    means = model.units.mean(visible_sums(torch.full_like(parameters.hidden_bias[None], 0.5), parameters))
    if model.base_bias is not None:
        means = model.units.mean(model.base_bias[None, : rows.shape[1]].to(rows, copy=True))
    for _ in range(_MEAN_FIELD_ROUNDS):
        hidden = BERNOULLI.mean(hidden_sums(torch.where(missing, means, rows), parameters))
        means = model.units.mean(visible_sums(hidden, parameters))
    return torch.where(missing, means, rows)


def pseudo_likelihood(rows: Tensor, model: StochasticModel, most_columns: int, has_missing: bool = False) -> Tensor:
    """With more than `most_columns` columns it is estimated from so many. Missing ones are filled, and not scored."""
    units, parameters = model.units, model.parameters.to(rows)
    columns = units.columns if isinstance(units, Mixed) else rows.shape[1]
    chosen = _chosen_columns(rows, columns, min(columns, most_columns))
    visible = _completed(rows, rows.isnan(), model) if has_missing else rows
    if isinstance(units, Mixed):
        scores = _mixed_scores(visible, parameters, units, chosen)
    else:
        scores = _binary_scores(visible, parameters, chosen)
    if not has_missing:
        return scores.mean(1) * columns
    known = ~rows.isnan()
    known = known[:, _alternatives(units, rows.device).units[:, 0]] if isinstance(units, Mixed) else known
    scored = known.gather(1, chosen)
    return (scores * scored).sum(1) / scored.sum(1).clamp(min=1) * known.sum(1)
