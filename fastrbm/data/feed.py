"""Puts each epoch's batches on the device: all at once if they fit, else a window ahead of the kernels."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm.data import shuffle
from fastrbm.data.shuffle import Batching, EpochOrder
from fastrbm.data.sources import Source, tensor_source
from fastrbm.runtime.devices import free_bytes, upload


def _compact(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


def _lies_on(source: Source, device: torch.device) -> bool:
    return source.tensor is not None and source.tensor.device == device and source.tensor.is_contiguous()


def delivered_types(sources: list[Source], device: torch.device) -> list[torch.dtype]:
    """The types of the data in a Feed's segments."""
    resident = all(_lies_on(source, device) for source in sources)
    return [source.dtype if resident else _compact(source.dtype) for source in sources]


def make_resident(source: Source, device: torch.device, reserved: int = 0, computed: bool = False) -> Source:
    """Moves the rows to the device if they fit with room to spare. This changes speed, never the batches.

    A CPU gains little from a second copy, so it takes in only one window's worth, or rows that are `computed`.
    """
    if _lies_on(source, device):
        return source
    dtype, values = _compact(source.dtype), source.rows * source.width
    worthwhile = device.type == "cuda" or computed or source.tensor is not None or values <= shuffle.WINDOW_VALUES
    if not worthwhile or values * dtype.itemsize > (free_bytes(device) - reserved) // 2:
        return source
    return replace(
        tensor_source(source.gathered(device, dtype), source.on_disk), labels=source.labels, vector=source.vector
    )


class Segment(NamedTuple):
    """Some consecutive steps: `order` indexes `data`, and splits into `steps` near-equal batches."""

    data: list[Tensor]  # the inputs, then any targets
    order: Tensor
    steps: int


class _Window(NamedTuple):
    epoch: int
    first_step: int
    last_step: int
    data: list[Tensor]
    order: Tensor


class Feed:
    """`share` = (rank, ranks) takes this rank's part of every batch, when all ranks hold the same rows."""

    def __init__(
        self,
        sources: list[Source],
        batching: Batching,
        device: torch.device,
        key: tuple[int, ...],
        weights: np.ndarray | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self.sources, self.batching, self.device, self.key = sources, batching, device, key
        self.weights, self.share = weights, share
        self.types = delivered_types(sources, device)
        self.resident = [source.gathered(device) for source in sources if _lies_on(source, device)]
        self.streams = len(self.resident) < len(sources)
        window_rows = max(shuffle.WINDOW_VALUES // sum(source.width for source in sources), 1)
        in_blocks = any(source.on_disk for source in sources) and sources[0].rows > window_rows
        self.block = max(window_rows // shuffle.BLOCKS_PER_WINDOW, 1) if in_blocks else 1
        self.window_steps = batching.steps
        if self.streams or in_blocks:
            self.window_steps = max(window_rows * batching.steps // max(batching.draws, 1), 1)
        self._order: tuple[int, EpochOrder] | None = None
        self._window: _Window | None = None
        self._ahead: Future[_Window] | None = None
        self._copies = torch.cuda.Stream(device) if self.streams and device.type == "cuda" else None
        self._reader = ThreadPoolExecutor(1, "fastrbm-feed", initializer=self._start_reader)

    def _start_reader(self) -> None:
        """A new thread starts on GPU 0, where pinning memory would make a context."""
        if self._copies is not None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(self._copies)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _rows(self, epoch: int, first_step: int, last_step: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            key = (*self.key, epoch)
            self._order = epoch, EpochOrder(self.sources[0].rows, self.batching.draws, self.block, self.weights, key)
        rows = self._order[1].window(self.batching.start(first_step), self.batching.start(last_step))
        rank, ranks = self.share
        return rows if ranks == 1 else rows[self.batching.place_in_batch(first_step, last_step) % ranks == rank]

    def _load(self, epoch: int, first_step: int, after: "torch.cuda.Event | None" = None) -> _Window:
        last_step = min(first_step + self.window_steps, self.batching.steps)
        rows = self._rows(epoch, first_step, last_step)
        if not self.streams:
            return _Window(epoch, first_step, last_step, self.resident, upload(rows, self.device))
        ascending, places = np.unique(rows, return_inverse=True)
        data = [
            self._staged(source.read(ascending), dtype) for source, dtype in zip(self.sources, self.types, strict=True)
        ]
        order = self._staged(torch.from_numpy(places), torch.int64)
        if after is not None:
            after.synchronize()  # the window before last is done with, so two are on the device at most
        data = [tensor.to(self.device, non_blocking=self._copies is not None) for tensor in data]
        order = order.to(self.device, non_blocking=True)
        if self._copies is not None:
            self._copies.synchronize()
        return _Window(epoch, first_step, last_step, data, order)

    def _staged(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Pinned, if it is to go from the host to a GPU. PyTorch hands the same pinned buffers out again."""
        if self._copies is None or tensor.is_cuda:
            return tensor.to(dtype).contiguous()
        return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor)

    def _turn_to(self, epoch: int, first_step: int) -> _Window:
        self._window = None
        if not self.streams:
            return self._load(epoch, first_step)
        window = self._ahead.result() if self._ahead else None
        if window is None or (window.epoch, window.first_step) != (epoch, first_step):
            if self._copies is not None:
                self._copies.wait_stream(torch.cuda.current_stream(self.device))
            window = self._reader.submit(self._load, epoch, first_step).result()
        queued = None
        if self._copies is not None:
            stream = torch.cuda.current_stream(self.device)
            queued = stream.record_event()
            for tensor in (*window.data, window.order):
                tensor.record_stream(stream)
        following = (epoch, window.last_step) if window.last_step < self.batching.steps else (epoch + 1, 0)
        self._ahead = self._reader.submit(self._load, *following, queued)
        return window

    def _own_rows_before(self, step: int) -> int:
        (rank, ranks), (short, longer) = self.share, divmod(self.batching.draws, self.batching.steps)
        of_short, of_long = (len(range(rank, size, ranks)) for size in (short, short + 1))
        return min(step, longer) * of_long + max(step - longer, 0) * of_short

    def segment(self, epoch: int, step: int, most_steps: int) -> Segment:
        """Up to `most_steps` steps from `step` on. It stops at the end of a window or of the epoch."""
        first_step = step - step % self.window_steps
        if self._window is None or (self._window.epoch, self._window.first_step) != (epoch, first_step):
            self._window = self._turn_to(epoch, first_step)
        last_step, before = min(step + most_steps, self._window.last_step), self._own_rows_before(first_step)
        order = self._window.order[self._own_rows_before(step) - before : self._own_rows_before(last_step) - before]
        return Segment(self._window.data, order, last_step - step)
