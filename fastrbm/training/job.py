"""The checked data of one call to fit, partial_fit or resume, shared out over the ranks."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.checks import Summary
from fastrbm.data.feed import Feed, delivered_types
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import Source
from fastrbm.devices import upload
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

    def _held(self, course: Course) -> np.ndarray | None:
        """The weight of each row that is held out.

        A heavy row stands for many, and gives up only its share of them: without it, its pattern would be unlearnt.
        """
        rows, random = self.sources[0].rows, np.random.default_rng((course.seed, HOLD_OUT, self._shard))
        count = min(round(course.held_fraction * rows), rows // 2)
        if not count:
            return None
        if self.weights is None:
            return np.bincount(random.choice(rows, count, replace=False), minlength=rows).astype(float)
        positive = self.weights[self.weights > 0]
        unit = positive.min() if np.allclose(positive / positive.min() % 1, 0) else np.median(positive)
        copies = np.rint(self.weights / unit).clip(1, 2**40).astype(np.int64)
        held = self.weights * (random.binomial(copies, course.held_fraction) / copies)
        return held if held.any() and (held < self.weights).any() else None

    def _weights_without_held(self, course: Course) -> np.ndarray | None:
        held = self._held(course)
        return self.weights if held is None else (1.0 if self.weights is None else self.weights) - held

    def _epoch(self, course: Course, holding: bool) -> tuple[list[int], int]:
        """The rows that an epoch draws from each shard, and its steps."""
        total_weight = sum(weight for _, weight in self.shards)
        draws = [
            max(round(self.rows * weight / total_weight) - round(course.held_fraction * rows) * holding, 1)
            for rows, weight in self.shards
        ]
        return draws, min(math.ceil(sum(draws) / course.batch_size), max(draws))

    def planned_steps(self, course: Course) -> int | None:
        """In the whole fit, unless it stops early. A stream has no known end."""
        return None if course.open_ended else course.epochs * self._epoch(course, holding=False)[1]

    def most_rows_a_rank(self, course: Course) -> int:
        """In any batch, on any rank, before or after the held-out rows rejoin."""
        epochs = [self._epoch(course, holding) for holding in (True, False)]
        rows = max(math.ceil(max(draws) / steps) for draws, steps in epochs)
        return math.ceil(rows / self.ranks.size) if len(self.shards) == 1 else rows

    @property
    def delivered_types(self) -> list[torch.dtype]:
        return delivered_types(self.sources, self.device)

    def feed(self, course: Course) -> Feed:
        """Also fixes the course's steps an epoch."""
        draws, course.steps_per_epoch = self._epoch(course, course.holding)
        share = (self.ranks.rank, self.ranks.size) if len(self.shards) == 1 else (0, 1)
        batching, key = Batching(draws[self._shard], course.steps_per_epoch), (course.seed, SHUFFLE, self._shard)
        weights = self._weights_without_held(course) if course.holding else self.weights
        return Feed(self.sources, batching, self.device, key, weights, share)

    def _sample(self, sources: list[Source], weights: np.ndarray | None, most: int, seed: int) -> list[Tensor]:
        """The same rows on every rank, in random order."""
        random = np.random.default_rng((seed, PROBE, self._shard))
        most = max(max(min(most, PROBE_VALUES // max(source.width for source in sources)), 16) // len(self.shards), 1)
        if weights is None:
            rows = random.choice(sources[0].rows, min(sources[0].rows, most), replace=False)
        elif len(np.unique(weights[weights > 0])) <= 1:
            rows = random.permutation(np.flatnonzero(weights))[:most]
        else:
            rows = random.choice(len(weights), most, p=weights / weights.sum())
        ascending, places = np.unique(rows, return_inverse=True)
        order = upload(places, self.device)
        sample = [source.read(ascending).to(self.device, torch.float32)[order] for source in sources]
        if len(self.shards) > 1:
            parts = self.ranks.gather([tensor.cpu() for tensor in sample])
            sample = [torch.cat(tensors).to(self.device) for tensors in zip(*parts, strict=True)]
        return sample

    def probe(self, course: Course) -> list[Tensor]:
        """A fixed sample of the rows in training."""
        if "probe" not in self._samples:
            weights = self._weights_without_held(course)
            self._samples["probe"] = self._sample(self.sources, weights, PROBE_ROWS, course.seed)
        return self._samples["probe"]

    def validation_rows(self, course: Course) -> list[Tensor] | None:
        """Few enough that scoring them stays a small part of an epoch."""
        if not self.validation and not course.holding:
            return None
        if "validation" not in self._samples:
            most = min(max(self.rows // 16, 512), VALIDATION_ROWS)
            held = None if self.validation else self._held(course)
            if held is None and not self.validation:
                held = np.zeros(self.sources[0].rows)
            self._samples["validation"] = self._sample(self.validation or self.sources, held, most, course.seed)
        return self._samples["validation"] if len(self._samples["validation"][0]) else None
