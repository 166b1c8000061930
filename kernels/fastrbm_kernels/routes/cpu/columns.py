"""Gaussian and categorical columns, as in mixed.py. Their loops go along the units, for 16 chains at a time.

Binary and categorical states are bits like any others. Gaussian ones are floats beside them, and their bits are 0.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.routes.cpu.compiler import helper, int64
from fastrbm_kernels.routes.cpu.draws import fill_uniforms
from fastrbm_kernels.routes.cpu.instructions import LANES
from fastrbm_kernels.routes.cpu.memory import padded, zeros
from fastrbm_kernels.routes.cpu.vectors import (
    exp,
    full,
    load,
    maximum,
    multiply_add,
    softplus,
    store,
    transpose_tile,
    where,
)

# The normal quantile is interpolated between so many points, and in the tails looked up for each possible uniform.
_CENTRE_STEPS, _TAIL, _UNIFORMS = 2**13, 2.0**-7, 2**23


class Columns(NamedTuple):
    gaussian: int
    binary: int
    starts: np.ndarray  # the first unit of each column after the Gaussian ones, and then the layer's width
    centre_quantiles: np.ndarray
    tail_quantiles: np.ndarray
    values: np.ndarray  # (chains, units): the Gaussian states and their squares
    across: np.ndarray  # (units, 16): a block's sums
    uniforms: np.ndarray  # (16 columns, 16 chains)
    tile: np.ndarray
    row: np.ndarray  # (1, columns): a row of data


@cache
def _quantiles() -> tuple[np.ndarray, np.ndarray]:
    centre = np.arange(_CENTRE_STEPS // 2 + 2).clip(min=1) / _CENTRE_STEPS
    tail = (np.arange(_TAIL * _UNIFORMS) + 0.5) / _UNIFORMS
    return ndtri(centre).astype(np.float32), ndtri(tail).astype(np.float32)


def gaussian_states(units: Mixed, chains: int) -> np.ndarray:
    return zeros(chains, padded(2 * units.gaussian))


def new_columns(units: Mixed, chains: int) -> Columns:
    return Columns(
        units.gaussian,
        units.binary,
        2 * units.gaussian + np.cumsum([0, *units.sizes], dtype=np.int64),
        *_quantiles(),
        values=gaussian_states(units, chains),
        across=zeros(padded(units.width), LANES),
        uniforms=zeros(LANES, LANES),
        tile=zeros(LANES, LANES),
        row=zeros(1, padded(units.columns)),
    )


@helper
def expand_row(columns: Columns, target: np.ndarray, row: int) -> None:
    """From `columns.row`. See Mixed.expand."""
    gaussian, starts = columns.gaussian, columns.starts
    for unit in range(0, target.shape[1], LANES):
        store(target, (row, unit), 0.0)
    for column in range(gaussian):
        target[row, column] = columns.row[0, column]
        target[row, gaussian + column] = columns.row[0, column] * columns.row[0, column] * np.float32(-0.5)
    for column in range(len(starts) - 1):
        code, start, stop = columns.row[0, gaussian + column], starts[column], starts[column + 1]
        if column < columns.binary:
            target[row, start] = code
        elif 0 <= code < stop - start and code == int64(code):
            target[row, start + int64(code)] = 1
        else:
            for unit in range(start, stop):
                target[row, unit] = code if code != code else np.float32(math.inf)


@helper
def _turn_across(columns: Columns, sums: np.ndarray, logits: Any, block: int) -> None:
    for unit in range(0, sums.shape[1], LANES):
        bias, base = load(logits.bias, (0, unit)), load(logits.base, unit)
        for lane in range(LANES):
            chain = block * LANES + lane
            store(columns.tile, (lane, 0), multiply_add(load(sums, (chain, unit)) + bias, logits.scales[chain], base))
        transpose_tile(columns.tile, (0, 0), columns.across, (unit, 0))


@helper
def _normal_quantile(columns: Columns, uniform: float) -> float:
    nearer_end: Any = min(uniform, np.float32(1) - uniform)
    if nearer_end < _TAIL:
        quantile = columns.tail_quantiles[int64(nearer_end * _UNIFORMS)]
    else:
        place = nearer_end * np.float32(_CENTRE_STEPS)
        below, above = columns.centre_quantiles[int64(place)], columns.centre_quantiles[int64(place) + 1]
        quantile = below + (place - np.float32(int64(place))) * (above - below)
    return quantile if uniform < 0.5 else -quantile


@helper
def _draw_gaussian(columns: Columns, column: int, block: int) -> None:
    square = columns.gaussian + column
    for lane in range(LANES):
        precision, normal = (
            columns.across[square, lane],
            _normal_quantile(columns, columns.uniforms[column % LANES, lane]),
        )
        value = (columns.across[column, lane] + normal * math.sqrt(precision)) / precision
        columns.values[block * LANES + lane, column] = value
        columns.values[block * LANES + lane, square] = value * value * np.float32(-0.5)


@helper
def _drawn_codes(across: np.ndarray, start: int, stop: int, uniform: Any) -> Any:
    peak, running, codes = load(across, (start, 0)), full(0.0), full(0.0)
    for unit in range(start + 1, stop):
        peak = maximum(load(across, (unit, 0)), peak)
    for unit in range(start, stop):
        running += exp(load(across, (unit, 0)) - peak)
        store(across, (unit, 0), running)
    threshold = uniform * running
    for unit in range(start, stop - 1):
        codes += where(load(across, (unit, 0)) < threshold, 1.0, 0.0)
    return codes


@helper
def draw_columns(columns: Columns, layer: Any, logits: Any, count: int, stream: Any, noise: np.ndarray) -> None:
    """See chains.draw."""
    states, starts = layer.states, columns.starts
    for block in range((count + LANES - 1) // LANES):
        _turn_across(columns, layer.sums, logits, block)
        for word in range(states.shape[1]):
            for lane in range(LANES):
                states[block, word, lane] = 0
        for column in range(columns.gaussian + len(starts) - 1):
            if column % LANES == 0:
                fill_uniforms(noise, stream.seed, stream.number, stream.first_chain // LANES + block, column // LANES)
                transpose_tile(noise, (0, 0), columns.uniforms, (0, 0))
            discrete, uniform = column - columns.gaussian, load(columns.uniforms, (column % LANES, 0))
            if discrete < 0:
                _draw_gaussian(columns, column, block)
            elif discrete < columns.binary:
                unit = starts[discrete]
                on = multiply_add(uniform, exp(0.0 - load(columns.across, (unit, 0))), uniform) < 1.0
                for lane in range(LANES):
                    states[block, unit >> 4, lane] |= (on >> lane & 1) << (unit & 15)
            else:
                start, stop = starts[discrete], starts[discrete + 1]
                store(columns.tile, (0, 0), _drawn_codes(columns.across, start, stop, uniform))
                for lane in range(LANES):
                    unit = start + int64(columns.tile[0, lane])
                    states[block, unit >> 4, lane] |= 1 << (unit & 15)


@helper
def log_normalisers(columns: Columns, sums: np.ndarray, logits: Any, block: int, known: np.ndarray) -> None:
    """Leaves the total of each chain of a block in `tile[0]`, less a constant, over the columns that are not known."""
    across, gaussian, totals = columns.across, columns.gaussian, full(0.0)
    _turn_across(columns, sums, logits, block)
    for column in range(gaussian + len(columns.starts) - 1):
        first = column if column < gaussian else columns.starts[column - gaussian]
        term = load(across, (first, 0))
        if column < gaussian:
            term = term * term / (2.0 * load(across, (gaussian + column, 0)))
        elif column < gaussian + columns.binary:
            term = softplus(term)
        else:
            for unit in range(first + 1, columns.starts[column - gaussian + 1]):
                term += softplus(load(across, (unit, 0)) - term)
        is_known = 0
        for lane in range(min(LANES, len(known) - block * LANES)):
            is_known |= int64(known[block * LANES + lane, first]) << lane
        totals += where(is_known, 0.0, term)
    store(columns.tile, (0, 0), totals)
