"""The checked data of one call to fit, partial_fit or resume, shared out over the ranks."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.checks import Summary
from fastrbm.data.feed import Feed
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import Source
from fastrbm.training.course import HOLD_OUT, PROBE, SHUFFLE, Course
from fastrbm.training.ranks import Ranks

# Scores during training come from at most this many rows, and this many values.
PROBE_ROWS, VALIDATION_ROWS, PROBE_VALUES = 1024, 4096, 2**22


@dataclass
class Job:
    """`sources` and `summaries` hold the inputs, then any targets. `shards` is (rows, weight) for each rank that
    has rows of its own, or one entry when all ranks hold the same."""

    sources: list[Source]
    summaries: list[Summary]
    validation: list[Source]
    weights: np.ndarray | None
    fingerprint: list[float]
    shards: list[tuple[int, float]]
    device: torch.device
    ranks: Ranks
    _samples: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.shards)

    @property
    def _shard(self) -> int:
        return self.ranks.rank if len(self.shards) > 1 else 0

    def _held(self, course: Course) -> np.ndarray:
        rows = self.sources[0].rows
        count = round(course.held_fraction * rows)
        if not count:
            return np.empty(0, np.int64)
        usable = np.arange(rows) if self.weights is None else np.flatnonzero(self.weights)
        random = np.random.default_rng((course.seed, HOLD_OUT, self._shard))
        return random.choice(usable, min(count, len(usable) // 2), replace=False)

    def _weights_without_held(self, course: Course) -> np.ndarray | None:
        held = self._held(course)
        if not len(held):
            return self.weights
        weights = np.ones(self.sources[0].rows) if self.weights is None else self.weights.copy()
        weights[held] = 0
        return weights

    def feed(self, course: Course) -> Feed:
        """Also fixes the course's steps an epoch."""
        total_weight = sum(weight for _, weight in self.shards)
        draws = [
            max(round(self.rows * weight / total_weight) - round(course.held_fraction * rows) * course.holding, 1)
            for rows, weight in self.shards
        ]
        course.steps_per_epoch = min(math.ceil(sum(draws) / course.batch_size), max(draws))
        share = (self.ranks.rank, self.ranks.size) if len(self.shards) == 1 else (0, 1)
        batching, key = Batching(draws[self._shard], course.steps_per_epoch), (course.seed, SHUFFLE, self._shard)
        weights = self._weights_without_held(course) if course.holding else self.weights
        return Feed(self.sources, batching, self.device, key, weights, share)

    def _sample(
        self, sources: list[Source], among: np.ndarray | None, weights: np.ndarray | None, most: int, seed: int
    ) -> list[Tensor]:
        """The same rows on every rank, in random order."""
        random = np.random.default_rng((seed, PROBE, self._shard))
        available = sources[0].rows if among is None else len(among)
        most = max(min(most, PROBE_VALUES // max(source.width for source in sources)), 16) // len(self.shards)
        count = min(available, max(most, 1))
        if weights is None or not count:
            rows = random.choice(available, count, replace=False)
        else:
            rows = random.choice(available, count, p=weights / weights.sum())
        ascending, places = np.unique(rows if among is None else among[rows], return_inverse=True)
        sample = [source.read(ascending)[torch.from_numpy(places)].to(self.device, torch.float32) for source in sources]
        if len(self.shards) > 1:
            parts = self.ranks.gather([tensor.cpu() for tensor in sample])
            sample = [torch.cat(tensors).to(self.device) for tensors in zip(*parts, strict=True)]
        return sample

    def probe(self, course: Course) -> list[Tensor]:
        """A fixed sample of the rows in training."""
        if "probe" not in self._samples:
            weights = self._weights_without_held(course)
            among = None if weights is None else np.flatnonzero(weights)
            chances = None if self.weights is None else self.weights[among]
            self._samples["probe"] = self._sample(self.sources, among, chances, PROBE_ROWS, course.seed)
        return self._samples["probe"]

    def validation_rows(self, course: Course) -> list[Tensor] | None:
        """Few enough that scoring them stays a small part of an epoch."""
        if not self.validation and not course.holding:
            return None
        if "validation" not in self._samples:
            most = min(max(self.rows // 16, 512), VALIDATION_ROWS)
            held = None if self.validation else self._held(course)
            chances = None if held is None or self.weights is None else self.weights[held]
            self._samples["validation"] = self._sample(
                self.validation or self.sources, held, chances, most, course.seed
            )
        return self._samples["validation"] if len(self._samples["validation"][0]) else None
