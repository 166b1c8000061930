"""Reads a Dataset, DataLoader or iterator once, so that it can be shuffled, shared out and resumed like an array."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from fastrbm.errors import TooLargeError

MEMORY_BYTES = 2**26
_SPARE_DISK_BYTES = 2**28


def _in_order(data: Iterable[Any] | Dataset) -> Iterable[Any]:
    """A loader's own shuffle is left out: it would defeat the seed and resuming, and training shuffles anyway."""
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=256, generator=torch.Generator())
    if isinstance(data, DataLoader) and type(data.sampler) is RandomSampler:
        whole = not data.sampler.replacement and len(data.sampler) == len(data.sampler.data_source)
        if whole:
            names = ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
            return DataLoader(
                data.dataset, generator=torch.Generator(), **{name: getattr(data, name) for name in names}
            )
    return data


def _batches(data: Iterable[Any] | Dataset) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    single_rows = isinstance(data, DataLoader) and data.batch_sampler is None and data.batch_size is None
    with torch.device("cpu"):  # a loader draws its seed on the default device, from a generator of the host's
        batches = iter(_in_order(data))
    for batch in batches:
        if isinstance(batch, Mapping):
            raise ValueError("The data set yields dictionaries; make it yield features, or (features, label) pairs.")
        features, *rest = batch if isinstance(batch, (tuple, list)) else (batch,)
        features = torch.as_tensor(features, device="cpu").detach()
        if single_rows and features.ndim == 1:
            features = features[None]
        labels = rest[0].detach().cpu() if rest and isinstance(rest[0], torch.Tensor) else None
        if features.ndim < 2 or features.is_complex():
            raise ValueError(f"Each batch must be real, with a row an example; got shape {tuple(features.shape)}.")
        yield features.flatten(1), None if labels is None else torch.atleast_1d(labels)


def spool(data: Iterable[Any] | Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows, in memory if they are few and else in a temporary file, and their labels if they have any."""
    rows, labels, layout = 0, [], None
    with tempfile.SpooledTemporaryFile(MEMORY_BYTES) as file:
        for features, batch_labels in _batches(data):
            values = (features if features.dtype in (torch.bool, torch.uint8) else features.float()).numpy()
            layout = layout or (values.shape[1], values.dtype)
            if (values.shape[1], values.dtype) != layout:
                raise ValueError(
                    f"From row {rows} on, the data have {values.shape[1]} features of {values.dtype}, after "
                    f"{layout[0]} of {layout[1]}. Give every row the same width and type."
                )
            if file.tell() > MEMORY_BYTES and shutil.disk_usage(tempfile.gettempdir()).free < _SPARE_DISK_BYTES:
                raise TooLargeError(
                    f"After {rows:,} rows, {tempfile.gettempdir()} has no room for more. Point TMPDIR at a larger "
                    "disk, or give an endless stream to partial_fit a chunk at a time."
                )
            file.write(values.tobytes())
            rows += len(values)
            if batch_labels is not None:
                labels.append(batch_labels)
        if layout is None or not file.tell():
            raise ValueError("The data set has no rows. Pass some data.")
        all_labels, shape = torch.cat(labels).numpy() if labels else None, (rows, layout[0])
        size = file.tell()
        file.seek(0)
        if size <= MEMORY_BYTES:
            return np.frombuffer(file.read(), layout[1]).reshape(shape), all_labels
        return np.memmap(file, layout[1], "r", shape=shape), all_labels  # the map outlives the unnamed file
