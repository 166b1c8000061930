"""Gaussian and categorical columns, as in mixed.py.

Going down, a tile's places are slots: each column gets `S.codes` of them, so that its draw is a reduction along the
last axis of the product's own tile. A table says which unit each slot stands for.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from scipy.special import ndtri
from torch import Tensor

from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.routes.triton.plan import padded
from fastrbm_kernels.routes.triton.tiles import Matrix, zero_tile


def _quantile_polynomial() -> tuple[float, ...]:
    """P, with the highest power first, for which a normal tail of exp(-t^2 / 2) starts at t - P(1 / t - 1 / 2)."""
    t = np.sqrt(-2 * np.log(np.geomspace(2.0**-24, 0.5, 2000)))
    return tuple(np.polyfit(1 / t - 0.5, t + ndtri(np.exp(-(t**2) / 2)), 11).tolist())


_POLYNOMIAL = tl.constexpr(_quantile_polynomial())
_TERMS = tl.constexpr(len(_POLYNOMIAL.value))


def slot_count(units: Mixed, codes: int) -> int:
    """The layer's padding gets slots too, or nothing would write its zeros."""
    return codes * units.columns + padded(units.width) - units.width


def layout_table(units: Mixed, codes: int, device: torch.device) -> Tensor:
    """For each padded unit its column, its code and its column's size; then each slot's unit, or -1."""
    column = units.over_units(torch.arange(units.columns, device="cpu")).numpy()
    by_column, sizes = np.argsort(column, kind="stable"), np.bincount(column)
    code = np.empty_like(column)
    code[by_column] = np.arange(units.width) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    slots = np.full(slot_count(units, codes), -1)
    slots[column * codes + code] = np.arange(units.width)
    slots[codes * units.columns :] = np.arange(units.width, padded(units.width))
    of_units = np.pad([column, code, sizes[column]], ((0, 0), (0, padded(units.width) - units.width)))
    return torch.tensor(np.concatenate([*of_units, slots]), dtype=torch.int32, device=device)


@triton.jit
def units_of_slots(layout: tl.tensor, first: int, S: tl.constexpr) -> tl.tensor:
    slot = first + tl.arange(0, S.tile_units)
    return tl.load(layout + 3 * S.padded_visible + slot, slot < S.slots, -1)


@triton.jit
def project_to_slots(hidden: Matrix, weight: Matrix, units: tl.tensor, row: int, S: tl.constexpr) -> tl.tensor:
    rows, depth = row + tl.arange(0, S.tile_rows)[:, None], tl.arange(0, S.depth)
    left = hidden.start + rows.to(tl.int64) * hidden.width + depth[None, :]
    right = weight.start + units[None, :].to(tl.int64) * weight.width + depth[:, None]
    has_weights = ((units >= 0) & (units < S.visible))[None, :]
    total = zero_tile(S.tile_rows, S.tile_units)
    for k in range(0, hidden.width + tl.program_id(1), S.depth):  # see products.projection
        states = tl.load(left + k, (rows < hidden.height) & (depth[None, :] < hidden.width - k), 0)
        weights = tl.load(right + k, has_weights & (depth[:, None] < hidden.width - k), 0)
        total = tl.dot(states, weights, total, input_precision="ieee")
    return total


@triton.jit
def _normal_quantile(uniform: tl.tensor) -> tl.tensor:
    t = tl.sqrt(-2 * tl.log(tl.minimum(uniform, 1 - uniform)))
    shortfall = tl.zeros_like(t)
    for term in tl.static_range(_TERMS):
        shortfall = shortfall * (1 / t - 0.5) + _POLYNOMIAL[term]
    return tl.where(uniform < 0.5, shortfall - t, t - shortfall)


@triton.jit
def quantiles(logits: tl.tensor, uniforms: tl.tensor, units: tl.tensor, first: int, S: tl.constexpr) -> tl.tensor:
    """Mixed.quantiles, for a tile of slots from `first` on, with a uniform for each of its columns."""
    COLUMNS: tl.constexpr = S.tile_units // S.codes
    is_real = tl.reshape((units >= 0) & (units < S.visible), (1, COLUMNS, S.codes))
    sums = tl.where(is_real, tl.reshape(logits, (S.tile_rows, COLUMNS, S.codes)), -1e30)
    column = first // S.codes + tl.arange(0, COLUMNS)[None, :, None]
    code, uniform = tl.arange(0, S.codes)[None, None, :], uniforms[:, :, None]

    chances = tl.exp(sums - tl.max(sums, 2, keep_dims=True))
    passed = tl.cumsum(chances, 2) < uniform * tl.sum(chances, 2, keep_dims=True)
    last = tl.sum(is_real.to(tl.int32), 2, keep_dims=True) - 1
    drawn = tl.where(code == tl.minimum(tl.sum(passed.to(tl.int32), 2, keep_dims=True), last), 1.0, 0.0)
    if S.binary:
        is_on = uniform < tl.sigmoid(tl.where(is_real, sums, 0.0))
        drawn = tl.where(column < S.gaussian + S.binary, tl.where(is_on, 1.0, 0.0), drawn)
    if S.gaussian:
        is_gaussian = column < S.gaussian
        linear = tl.sum(tl.where(is_gaussian & (code == 0), sums, 0.0), 2, keep_dims=True)
        precision = tl.sum(tl.where(code == 1, tl.where(is_gaussian, sums, 1.0), 0.0), 2, keep_dims=True)
        precision = tl.maximum(precision, 1e-6)  # as in a row past the chains' end, which has no temperature
        value = (linear + _normal_quantile(uniform) * tl.sqrt(precision)) / precision
        drawn = tl.where(is_gaussian, tl.where(code == 0, value, -value * value / 2), drawn)
    return tl.reshape(tl.where(is_real, drawn, 0.0), (S.tile_rows, S.tile_units))


@triton.jit
def column_of_units(layout: tl.tensor, units: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(layout + units, units < S.visible, 0)


@triton.jit
def expanded(values: tl.tensor, layout: tl.tensor, units: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From the values of these units' columns. A code that its column does not have gives NaN."""
    code = tl.load(layout + S.padded_visible + units, units < S.visible, 0)
    size = tl.load(layout + 2 * S.padded_visible + units, units < S.visible, 0)
    is_code = (values >= 0) & (values < size) & (values == tl.floor(values))
    one_hot = tl.where(is_code, tl.where(values == code, 1.0, 0.0), float("nan"))
    values = tl.where((units >= S.gaussian) & (units < 2 * S.gaussian), -values * values / 2, values)
    return tl.where(units < 2 * S.gaussian + S.binary, values, one_hot)
