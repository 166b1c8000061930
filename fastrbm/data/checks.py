"""One pass over the data that refuses bad values and gathers what training starts from."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.sources import Source, open_source
from fastrbm.runtime.devices import CPU, upload
from fastrbm.runtime.ranks import Ranks
from fastrbm_kernels.routes.cpu import moments_kernel

_FEWEST_VALUES_FOR_A_KERNEL = 2**22


@dataclass(frozen=True)
class Summary:
    """Per-column statistics in float64, over all ranks' rows."""

    mean: Tensor
    variance: Tensor
    constant: Tensor  # bool
    has_negative: bool  # in any column
    has_missing: bool
    rows: Tensor  # that know each column. With weights, the number of equal rows that would tell as much


def _refuse(chunk: Tensor, bad: Tensor, first_row: int, name: str, cure: str) -> None:
    row, column = bad.nonzero()[0].tolist()
    value = float(chunk[row, column])
    shown = "NaN" if value != value else "infinity" if abs(value) == np.inf else f"{value:g}"
    raise ValueError(f"{name} contains {shown} at row {first_row + row}, column {column}. {cure}")


class Found(NamedTuple):
    """What the same wait for the device shows of a chunk."""

    negative: bool
    missing: bool


def check_values(chunk: Tensor, first_row: int, name: str, unit_interval: bool, allow_nan: bool = False) -> Found:
    if chunk.dtype == torch.bool:
        return Found(negative=False, missing=False)
    low, high = torch.stack(torch.aminmax(chunk)).tolist()
    if allow_nan and low != low:
        return check_values(chunk.masked_fill(chunk.isnan(), 0), first_row, name, unit_interval)._replace(missing=True)
    largest = float(torch.finfo(torch.float32).max)
    if not -largest <= low <= high <= largest:
        cure = "Every value must be finite in float32: drop, fill or rescale such entries first."
        _refuse(chunk, ~(chunk.double().abs() <= largest), first_row, name, cure)
    # Min-max scalers overshoot by a rounding error.
    if unit_interval and (low < -1e-6 or high > 1 + 1e-6):
        cure = (
            "A BernoulliRBM needs values in [0, 1]: scale or binarise the data (pixels / 255), or use RBM or ReluRBM."
        )
        label = f"Negative values in data: {name}" if low < 0 else name
        _refuse(chunk, (chunk.double() < -1e-6) | (chunk.double() > 1 + 1e-6), first_row, label, cure)
    return Found(negative=bool(np.float32(low) < 0), missing=False)


def check_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    column = open_column(sample_weight, "sample_weight")
    if column.rows != rows or not column.vector:
        raise ValueError(f"sample_weight must be a vector with one weight for each of the {rows} rows.")
    weights = column.gathered(CPU, torch.float64).numpy()[:, 0]
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must be finite and not negative, with at least one weight above zero.")
    return weights if 1e-100 < weights.max() < 1e100 else weights / weights.max()  # their squares must stay finite


def open_column(values: Any, name: str) -> Source:
    """Like open_source, but a vector is one column."""
    if not hasattr(values, "shape") or hasattr(values, "iloc"):
        values = np.asarray(values)
    if len(values.shape) == 1:
        return replace(open_source(values[:][:, None], name), vector=True)
    return open_source(values, name)


def _share(total: Tensor, weight: Tensor | float) -> Tensor:
    """Their ratio, and 0 for a column that has no weight."""
    return (total / weight).nan_to_num_(0, 0, 0) if isinstance(weight, Tensor) else total / (weight or 1)


class Scan:
    """This rank's rows, checked and summed. Sums are taken about the first row, so a large offset costs no digits.

    With `identify`, `fingerprint` tells one data set from another, and from its own rows in another order.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device,
        weights: np.ndarray | None,
        name: str,
        unit_interval: bool = False,
        identify: bool = True,
        allow_nan: bool = False,
    ) -> None:
        first = 0 if weights is None else int(np.argmax(weights > 0))
        self.rows = source.rows
        self.origin = source.read(slice(first, first + 1))[0].to(device).float().double()
        if allow_nan:
            self.origin.nan_to_num_()
        self.total, self.squares, self.absent = self.origin.new_zeros(3, source.width)
        self.has_negative = self.has_missing = False
        self.weight = float(source.rows if weights is None else weights.sum())
        self.squared_weight = float(source.rows if weights is None else weights @ weights)
        columns = cosines(source.width, torch.float64, device)
        order_check: Tensor | float = 0.0
        is_large = source.rows * source.width >= _FEWEST_VALUES_FOR_A_KERNEL
        self._kernel = moments_kernel() if device.type == "cpu" and is_large else None
        for rows, chunk in source.chunks(device):
            negative, missing = check_values(chunk, rows.start, name, unit_interval, allow_nan)
            if weights is None:
                weight = self.origin.new_ones(len(chunk))
            else:
                weight = upload(weights[rows].copy(), device)
                negative = negative and bool(((chunk.float() < 0).any(1) & (weight > 0)).any())
            self.has_negative |= negative
            if missing:
                self.has_missing = True
                self.absent += weight @ chunk.isnan().double()
                chunk = torch.where(chunk.isnan(), self.origin.float(), chunk.float())
            mixed = self._add(chunk, weight, columns if identify else None)
            if identify:
                place = torch.arange(rows.start, rows.stop, dtype=torch.float64, device=device).cos_()
                order_check = order_check + mixed @ (place * weight)
        self.fingerprint: list[float] = []
        if isinstance(order_check, Tensor):
            marks = torch.stack([self.origin @ columns, self.squares.sum(), order_check])
            self.fingerprint = [float(source.rows), *marks.tolist()]

    def _add(self, chunk: Tensor, weight: Tensor, mixture: Tensor | None) -> Any:
        """Returns the rows' offsets from the origin, times `mixture` if there is one."""
        if self._kernel is not None:
            rows = chunk.view(torch.uint8) if chunk.dtype.itemsize == 1 else chunk.float()
            mixed: Any = torch.empty_like(weight)
            tensors = (
                rows,
                weight,
                self.origin,
                self.origin if mixture is None else mixture,
                self.total,
                self.squares,
                mixed,
            )
            self._kernel(*(tensor.contiguous().numpy() for tensor in tensors))
            return mixed
        centred = chunk.float().double().sub_(self.origin)
        mixed = None if mixture is None else centred @ mixture
        self.total += weight @ centred
        self.squares += weight @ centred.square_()
        return mixed

    def summary(self, ranks: Ranks) -> Summary:
        known: Tensor | float = self.weight  # each column's weight
        if self.has_missing:
            present = self.weight - self.absent
            known = present * (present > 1e-12 * self.weight)  # which is all that rounding leaves of a missing column
        offset = _share(self.total, known)
        mean = self.origin + offset
        squares = self.squares - self.total * offset
        weight, squared_weight = self.weight, self.squared_weight
        constant, has_negative, has_missing = self.squares == 0, self.has_negative, self.has_missing
        if ranks.size > 1:
            totals = ranks.sum(self.total.new_tensor([weight, squared_weight, has_negative, has_missing]))
            weight, squared_weight, has_negative, has_missing = totals.tolist()
            own_mean, own_known, known = mean, known, ranks.sum(torch.zeros_like(mean) + known)
            mean = ranks.sum(_share(own_mean * own_known, known))
            squares = ranks.sum(squares + own_known * (own_mean - mean).square())
            constant = (ranks.sum(self.squares) == 0) & (ranks.max(self.origin) == -ranks.max(-self.origin))
        variance = _share(squares.clamp(min=0), known)
        rows = known * (weight / squared_weight)
        rows = rows if isinstance(rows, Tensor) else torch.full_like(mean, rows)
        return Summary(mean, variance, constant, bool(has_negative), bool(has_missing), rows)


@lru_cache(maxsize=16)
def cosines(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike coefficients, for a sum that tells one order of values from another. Do not write to them."""
    return torch.arange(count, device=device).to(dtype).cos()


def same_data(first: list[float], second: list[float]) -> bool:
    """Allows for another device's order of summation."""
    return len(first) == len(second) and bool(np.allclose(first, second, rtol=1e-9, atol=0))
