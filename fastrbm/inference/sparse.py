"""The hidden sums of a sparse matrix, from its stored values alone."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fastrbm.data.sources import Source, open_source
from fastrbm.runtime.devices import upload
from fastrbm_kernels.state import Parameters

# With a larger share of its cells stored, a dense product is as fast.
_MOST_DENSITY = 0.25


def sparse_hidden_sums(source: Source, parameters: Parameters, unit_interval: bool) -> Source | None:
    """None unless the rows are sparse and sound. It is the dense way that names a bad cell."""
    matrix = source.sparse
    if matrix is None or not 0 < matrix.nnz <= _MOST_DENSITY * source.rows * source.width:
        return None
    low, high = (0, 1) if unit_interval else (-1e30, 1e30)
    if not (matrix.has_canonical_format and low <= float(matrix.data.min()) <= float(matrix.data.max()) <= high):
        return None
    dtype, device = torch.promote_types(source.dtype, torch.float32), parameters.weight.device
    weight, _, bias = parameters.to(dtype)

    def read(rows: slice | np.ndarray) -> Tensor:
        part = matrix[rows]
        if not part.nnz:
            return bias.repeat(part.shape[0], 1)
        values = open_source(part.data[None]).gathered(device, dtype)[0]
        columns, starts = (upload(indices, device) for indices in (part.indices, part.indptr[:-1]))
        return embedding_bag(columns, weight, starts, mode="sum", per_sample_weights=values).add_(bias)

    return Source(source.rows, len(bias), dtype, read, device=device)
