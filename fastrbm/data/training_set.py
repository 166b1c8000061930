"""The checked data of one call to fit, partial_fit or resume, shared out over the ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.checks import Scan, Summary, same_data
from fastrbm.data.feed import Feed, delivered_types
from fastrbm.data.schema import Schema, as_units, visible_units
from fastrbm.data.shuffle import Batching
from fastrbm.data.sources import Source
from fastrbm.data.timeline import Timeline
from fastrbm.runtime.devices import upload
from fastrbm.runtime.ranks import Ranks
from fastrbm.runtime.seeds import Purpose, generator
from fastrbm_kernels.units import StochasticUnits

# Scores during training come from at most this many rows, and this many values.
PROBE_ROWS = 1024
VALIDATION_ROWS = 4096
PROBE_VALUES = 2**22
MEAN_ROWS = 2**16


class RankData(NamedTuple):
    """What one rank was given, already checked. Each list holds the inputs, then any targets."""

    sources: list[Source]
    scans: list[Scan]
    validation: list[Source]
    weights: np.ndarray | None
    fingerprint: list[float]
    hidden: int  # the width of the layer that it is to train
    schema: Schema | None


class Shard(NamedTuple):
    rows: int
    weight: float


@dataclass
class TrainingSet:
    """`sources` and `summaries` hold the inputs, then any targets."""

    sources: list[Source]
    summaries: list[Summary]
    validation: list[Source]
    weights: np.ndarray | None
    fingerprint: list[float]  # tells these data from others
    hidden: int
    shards: list[Shard]  # one for each rank, or one in all if the ranks hold the same rows
    device: torch.device
    ranks: Ranks
    schema: Schema | None  # with one, the inputs are its codes, and all that is made of them here is in units
    _probe: list[Tensor] = field(default_factory=list)
    _holed_probe: list[Tensor] = field(default_factory=list)
    _validation_rows: list[Tensor] = field(default_factory=list)

    @classmethod
    def joined(cls, own: RankData, device: torch.device, ranks: Ranks) -> Self:
        """All ranks call this together."""
        own_widths = (own.sources[0].width, own.hidden)
        own_shard = Shard(own.scans[0].rows, own.scans[0].weight)
        widths, fingerprints, shards = zip(*ranks.gather((own_widths, own.fingerprint, own_shard)), strict=True)
        if any(other != own_widths for other in widths):
            raise ValueError(f"The ranks' data differ in width: {list(widths)}.")
        if own.schema and any(other != own.schema.to_dict() for other in ranks.gather(own.schema.to_dict())):
            raise ValueError(
                "The ranks' columns differ in their categories or scales; give every rank all of the rows."
            )
        same_rows = all(same_data(fingerprints[0], other) for other in fingerprints)
        distinct = 1 if same_rows else ranks.size
        return cls(
            sources=own.sources,
            summaries=[scan.summary(Ranks() if same_rows else ranks) for scan in own.scans],
            validation=own.validation,
            weights=own.weights,
            fingerprint=[value for fingerprint in fingerprints[:distinct] for value in fingerprint],
            hidden=own.hidden,
            shards=list(shards[:distinct]),
            device=device,
            ranks=ranks,
            schema=own.schema,
        )

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def visible(self) -> int:
        """Units, of which a column may have several."""
        return len(self.summaries[0].mean)

    @property
    def units(self) -> StochasticUnits:
        return visible_units(self.schema)

    @property
    def is_alignment(self) -> bool:
        return bool(self.schema and self.schema.alphabet)

    @property
    def has_missing(self) -> bool:
        return self.summaries[0].has_missing

    def column_of(self, unit: int) -> str | int:
        """Its name, or else its position."""
        if self.schema is None:
            return unit
        return self.schema.names[self.schema.column_of_unit[unit]]

    def with_means(self, inputs: Tensor) -> Tensor:
        """In place of any missing cells."""
        return torch.where(inputs.isnan(), self.summaries[0].mean.float(), inputs) if self.has_missing else inputs

    @property
    def delivered_types(self) -> list[torch.dtype]:
        return delivered_types(self.sources, self.device)

    @property
    def _own_shard(self) -> int:
        return self.ranks.rank if len(self.shards) > 1 else 0

    def _held_weights(self, timeline: Timeline) -> np.ndarray | None:
        """The weight of each row that is held out.

        A heavy row stands for many, and gives up only its share of them: without it, its pattern would be unlearnt.
        """
        rows = self.sources[0].rows
        count = min(round(timeline.held_fraction * rows), rows // 2)
        if not count:
            return None
        random = generator(timeline.seed, Purpose.HOLD_OUT, self._own_shard)
        if self.weights is None or self.is_alignment:  # a heavy sequence is a lone one
            chosen = np.bincount(random.choice(rows, count, replace=False), minlength=rows).astype(float)
            held = chosen if self.weights is None else chosen * self.weights
            return held if self.weights is None or (held.any() and (held < self.weights).any()) else None
        positive = self.weights[self.weights > 0]
        unit = positive.min() if np.allclose(positive / positive.min() % 1, 0) else np.median(positive)
        copies = np.rint(self.weights / unit).clip(1, 2**40).astype(np.int64)
        held = self.weights * (random.binomial(copies, timeline.held_fraction) / copies)
        return held if held.any() and (held < self.weights).any() else None

    def _weights_without_held(self, timeline: Timeline) -> np.ndarray | None:
        held = self._held_weights(timeline)
        return self.weights if held is None else (1.0 if self.weights is None else self.weights) - held

    def _epoch(self, timeline: Timeline, holding_out: bool) -> tuple[list[int], int]:
        """The rows that an epoch draws from each shard, and its steps."""
        total_weight = sum(shard.weight for shard in self.shards)
        draws = [
            max(round(self.rows * weight / total_weight) - round(timeline.held_fraction * rows) * holding_out, 1)
            for rows, weight in self.shards
        ]
        return draws, min(math.ceil(sum(draws) / timeline.batch_size), max(draws))

    def planned_steps(self, timeline: Timeline) -> int | None:
        """In the whole fit, unless it stops early. A stream has no known end."""
        return None if timeline.open_ended else timeline.epochs * self._epoch(timeline, holding_out=False)[1]

    def most_rows_a_rank(self, timeline: Timeline) -> int:
        """In any batch, on any rank, before or after the held-out rows rejoin."""
        epochs = [self._epoch(timeline, holding_out) for holding_out in (True, False)]
        rows = max(math.ceil(max(draws) / steps) for draws, steps in epochs)
        return math.ceil(rows / self.ranks.size) if len(self.shards) == 1 else rows

    def feed(self, timeline: Timeline) -> Feed:
        draws, steps = self._epoch(timeline, timeline.holding_out)
        return Feed(
            self.sources,
            Batching(draws[self._own_shard], steps),
            self.device,
            key=(timeline.seed, Purpose.SHUFFLE, self._own_shard),
            weights=self._weights_without_held(timeline) if timeline.holding_out else self.weights,
            share=(self.ranks.rank, self.ranks.size) if len(self.shards) == 1 else (0, 1),
        )

    def _sample(self, sources: list[Source], weights: np.ndarray | None, most: int, seed: int) -> list[Tensor]:
        """The same rows on every rank, in random order."""
        random = generator(seed, Purpose.PROBE, self._own_shard)
        sources = [as_units(sources[0], self.schema, self.device), *sources[1:]]
        most = max(min(most, PROBE_VALUES // max(source.width for source in sources)), 16)
        most = max(most // len(self.shards), 1)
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

    def mean_of(self, function: Callable[[Tensor], Tensor], seed: int) -> Tensor:
        """The weighted mean of a function of the inputs, from up to MEAN_ROWS of each shard. All ranks call this."""
        source = as_units(self.sources[0], self.schema, self.device)
        share = self.shards[self._own_shard].weight / sum(s.weight for s in self.shards)
        chosen, weights = np.arange(source.rows), np.ones(source.rows) if self.weights is None else self.weights
        if source.rows > MEAN_ROWS:
            draws = generator(seed, Purpose.PROBE, self._own_shard, 1).choice(
                chosen, MEAN_ROWS, p=weights / weights.sum()
            )
            chosen, weights = np.unique(draws, return_counts=True)
        weights, step = weights * share / weights.sum(), source.chunk_starts(self.device).step
        parts = (slice(start, start + step) for start in range(0, len(chosen), step))
        total = sum(
            upload(weights[part], self.device)
            @ function(self.with_means(source.read(chosen[part]).to(self.device))).double()
            for part in parts
        )
        assert isinstance(total, Tensor)
        return self.ranks.sum(total) if len(self.shards) > 1 else total

    def holed_probe(self, timeline: Timeline) -> list[Tensor]:
        """A fixed sample of the rows in training, with NaN for their missing cells."""
        if not self._holed_probe:
            weights = self._weights_without_held(timeline)
            self._holed_probe = self._sample(self.sources, weights, PROBE_ROWS, timeline.seed)
        return self._holed_probe

    def probe(self, timeline: Timeline) -> list[Tensor]:
        """That sample, with no cell missing."""
        if not self._probe:
            inputs, *targets = self.holed_probe(timeline)
            self._probe = [self.with_means(inputs), *targets]
        return self._probe

    def scored_rows(self, timeline: Timeline) -> list[Tensor]:
        """As much of the probe as can be scored often."""
        return [rows[: max(self.rows // 32, 256)] for rows in self.holed_probe(timeline)]

    def validation_rows(self, timeline: Timeline) -> list[Tensor] | None:
        """Few enough that scoring them stays a small part of an epoch."""
        if not self.validation and not timeline.holding_out:
            return None
        if not self._validation_rows:
            most = min(max(self.rows // 16, 512), VALIDATION_ROWS)
            held = None if self.validation else self._held_weights(timeline)
            if held is None and not self.validation:
                held = np.zeros(self.sources[0].rows)
            self._validation_rows = self._sample(self.validation or self.sources, held, most, timeline.seed)
        return self._validation_rows if len(self._validation_rows[0]) else None
