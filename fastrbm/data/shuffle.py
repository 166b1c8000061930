"""Which rows make up each batch: a pure function of the seed and the epoch, so a run can resume anywhere."""

from dataclasses import dataclass

import numpy as np

# A streamed window holds this many fp32 values' worth of rows, drawn from this many places in a file.
WINDOW_VALUES = 2**24
BLOCKS_PER_WINDOW = 512


@dataclass(frozen=True)
class Batching:
    """An epoch of `draws` rows, cut into `steps` near-equal batches, the longer ones first."""

    draws: int
    steps: int

    def start(self, step: int) -> int:
        short, longer = divmod(self.draws, self.steps)
        return step * short + min(step, longer)

    def place_in_batch(self, first_step: int, last_step: int) -> np.ndarray:
        bounds = np.array([self.start(step) for step in range(first_step, last_step + 1)])
        return np.arange(bounds[0], bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))


class EpochOrder:
    """The rows at each position of one epoch.

    With `block` of 1 this is a uniform shuffle. A file larger than a window is read in blocks of neighbouring rows:
    each window takes one block from every stretch of the file, so that a sorted file mixes evenly, and is then
    shuffled within itself. No index of all rows is kept unless they have weights.
    """

    def __init__(self, rows: int, draws: int, block: int, weights: np.ndarray | None, key: tuple[int, ...]) -> None:
        random = np.random.default_rng(key)
        self.rows, self.block, self.key, self.drawn = rows, block, key, None
        if block == 1:
            self.blocks, self.offset = random.permutation(rows), 0
        else:
            whole = rows // block
            stretch = np.arange(whole) * BLOCKS_PER_WINDOW // whole
            by_stretch = np.lexsort((random.random(whole), stretch))
            lengths = np.bincount(stretch)[stretch]
            turn = (np.arange(whole) - np.searchsorted(stretch, stretch) + random.random(whole)) / lengths
            self.blocks, self.offset = np.append(by_stretch[np.argsort(turn)], whole), int(random.integers(rows))
        if weights is not None:
            # Systematic resampling: each row comes as near to its expected number of times as it can.
            order = self._positions(0, rows)
            running = np.cumsum(weights[order])
            reached = np.minimum(np.floor(running * (draws / running[-1]) + random.random()), draws).astype(np.int64)
            self.drawn = np.repeat(order, np.diff(np.where(running == running[-1], draws, reached), prepend=0))
            if block == 1:
                random.shuffle(self.drawn)

    def _positions(self, start: int, stop: int) -> np.ndarray:
        if self.block == 1:
            return self.blocks[start:stop]
        block, within = np.divmod(np.arange(start, stop), self.block)
        return (self.blocks[block] * self.block + within + self.offset) % self.rows

    def window(self, start: int, stop: int) -> np.ndarray:
        rows = self._positions(start, stop) if self.drawn is None else self.drawn[start:stop]
        return rows if self.block == 1 else np.random.default_rng((*self.key, 1 + start)).permutation(rows)
