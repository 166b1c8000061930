"""The sums of a scan of the data, in one pass and in float64."""

import numpy as np

from fastrbm_kernels.routes.cpu.compiler import Kernel


def _add_moments(
    rows: np.ndarray,
    weights: np.ndarray,
    origin: np.ndarray,
    mixture: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
    mixed: np.ndarray,
) -> None:
    """Adds the rows' weighted offsets from `origin`, and their squares. Writes each offset's product with `mixture`."""
    for row in range(len(rows)):
        weight, running = weights[row], 0.0
        for column in range(rows.shape[1]):
            offset = rows[row, column] - origin[column]
            total[column] += weight * offset
            squares[column] += weight * offset * offset
            running += offset * mixture[column]
        mixed[row] = running


add_moments = Kernel(_add_moments, has_plain_loops=True)
