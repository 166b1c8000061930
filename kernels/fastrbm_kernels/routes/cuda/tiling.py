"""How steps.cu and updates.cu spread a model over a card, as a pure function of the shape and the card's limits."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda.layouts import TILE, WARP, ceil_div
from fastrbm_kernels.routes.cuda.loader import ELEMENTS, Constants, Kernel

WARPS = 8
TILE_BYTES, COUNTER_BYTES, MESSAGE_BYTES = 2 * TILE * TILE, 128, 8
# The (visible, hidden) tiles of W that a warp can own, with its velocity and gradient, and not spill.
_PART_SHAPES = ((1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (4, 1), (5, 1))
_MOST_FACTOR_TILES = 16


class Split(NamedTuple):
    """How one layer's tiles of 16 units are dealt out."""

    units: int
    slice_tiles: int  # that a member of a team computes
    shards: int
    shard_warps: int
    warp_tiles: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.units, TILE)

    @property
    def shard_tiles(self) -> int:
        return self.shard_warps * self.warp_tiles

    @property
    def parts(self) -> int:
        return self.shards * self.shard_warps

    def constants(self, layer: str) -> Constants:
        return (
            (layer, self.units),
            (f"{layer}_SLICE", self.slice_tiles),
            (f"{layer}_SHARDS", self.shards),
            (f"{layer}_WARPS", self.shard_warps),
            (f"{layer}_WARP_TILES", self.warp_tiles),
        )


class Tiling(NamedTuple):
    """tiles.cuh describes the two roles of a block: member of a team, and owner of a shard."""

    visible: Split
    hidden: Split
    teams: int
    members: int
    chunk_tiles: int  # tiles of 16 rows that a team takes at a time
    row_tiles: int  # that there is room for
    keeps_inputs: bool  # both layers of a team's only chunk stay in shared memory
    factor_tiles: int = 1  # tiles of rows whose statistics a shard sums at a time

    @property
    def blocks(self) -> int:
        return max(self.teams * self.members, self.visible.shards * self.hidden.shards)

    def span(self, layer: Split) -> int:
        """The layer's tiles, padded so that no slice or shard reaches past them."""
        return max(self.members * layer.slice_tiles, layer.shards * layer.shard_tiles)

    @property
    def weight_bytes(self) -> int:
        return TILE_BYTES * self.span(self.visible) * self.span(self.hidden)

    def activation_bytes(self, layer: Split) -> int:
        return TILE_BYTES * self.row_tiles * self.span(layer)

    def vector_bytes(self, layer: Split) -> int:
        return 4 * TILE * self.span(layer)

    @property
    def shared_bytes(self) -> int:
        """`Shared` in tiles.cuh, which asserts this size."""
        widths = self.visible.tiles, self.hidden.tiles
        input_tiles = self.chunk_tiles * (sum(widths) if self.keeps_inputs else max(widths))
        weight_tiles = self.visible.tiles * self.hidden.slice_tiles + self.visible.slice_tiles * self.hidden.tiles
        factor_tiles = self.factor_tiles * (self.visible.shard_tiles + self.hidden.shard_tiles)
        tiles = max(weight_tiles, factor_tiles) + input_tiles
        slice_units = TILE * (self.visible.slice_tiles + self.hidden.slice_tiles)
        return TILE_BYTES * tiles + 4 * (WARPS * TILE * TILE + 2 * slice_units + (WARPS + 1) * WARPS)

    def kernel(
        self, name: str, *, operand: torch.dtype, data: torch.dtype, scratch_bytes: int, constants: Constants = ()
    ) -> Kernel:
        own = (
            *self.visible.constants("VISIBLE"),
            *self.hidden.constants("HIDDEN"),
            ("BLOCKS", self.blocks),
            ("TEAMS", self.teams),
            ("MEMBERS", self.members),
            ("CHUNK_TILES", self.chunk_tiles),
            ("ROW_TILES", self.row_tiles),
            ("FACTOR_TILES", self.factor_tiles),
            ("KEEPS_INPUTS", int(self.keeps_inputs)),
            ("SHARED_BYTES", self.shared_bytes),
            ("SCRATCH_BYTES", scratch_bytes),
            ("OPERAND", ELEMENTS[operand]),
            ("DATA", ELEMENTS[data]),
        )
        return Kernel(name, WARPS * WARP, own + constants, cooperative=True)


def _shardings(visible: int, hidden: int) -> Iterator[tuple[Split, Split]]:
    def split(units: int, warps: int, warp_tiles: int) -> Split:
        shards = ceil_div(units, TILE * warps * warp_tiles)
        return Split(units, slice_tiles=0, shards=shards, shard_warps=warps, warp_tiles=warp_tiles)

    for (visible_tiles, hidden_tiles), visible_warps in product(_PART_SHAPES, (1, 2, 4, 8)):
        yield split(visible, visible_warps, visible_tiles), split(hidden, WARPS // visible_warps, hidden_tiles)


def _sharding_cost(sharding: tuple[Split, Split]) -> tuple[int, int]:
    """A guess at the time, in tiles that a block loads, and then the blocks that meet at a barrier."""
    visible, hidden = sharding
    arithmetic = 4 * visible.warp_tiles * hidden.warp_tiles
    return visible.shard_tiles + hidden.shard_tiles + arithmetic, visible.shards * hidden.shards


def _with_most_factors(tiling: Tiling, card: Card) -> Tiling | None:
    counts = range(min(tiling.row_tiles, _MOST_FACTOR_TILES), 0, -1)
    tilings = (tiling._replace(factor_tiles=count) for count in counts)
    return next((tiling for tiling in tilings if tiling.shared_bytes <= card.shared_memory), None)


@lru_cache(maxsize=256)
def plan_tiling(
    rows: int, visible: int, hidden: int, card: Card, *, chunk_rows: int, keep_inputs: bool = False
) -> Tiling | None:
    """Small shards, and the teams that need the fewest turns at the rows. None if the model does not fit.

    A block has a multiprocessor to itself, so that all run at once.
    """
    shardings = [
        pair for pair in _shardings(visible, hidden) if pair[0].shards * pair[1].shards <= card.multiprocessors
    ]
    if not shardings:
        return None
    layers = min(shardings, key=_sharding_cost)
    chunks = ceil_div(rows, chunk_rows)
    team_counts = {ceil_div(chunks, turns) for turns in range(1, chunks + 1)}
    for teams in sorted((count for count in team_counts if count <= card.multiprocessors), reverse=True):
        sliced = [layer._replace(slice_tiles=ceil_div(layer.tiles, card.multiprocessors // teams)) for layer in layers]
        for keeps_inputs in (keep_inputs and teams == chunks, False):
            tiling = Tiling(
                visible=sliced[0],
                hidden=sliced[1],
                teams=teams,
                members=max(ceil_div(layer.tiles, layer.slice_tiles) for layer in sliced),
                chunk_tiles=chunk_rows // TILE,
                row_tiles=chunks * chunk_rows // TILE,
                keeps_inputs=keeps_inputs,
            )
            if fitted := _with_most_factors(tiling, card):
                return fitted
    return None


def split_batches(rows: int, steps: int, most_rows: int) -> tuple[int, int]:
    """The rows of the shorter batches, and how many batches have one more."""
    if rows > steps * most_rows:
        raise ValueError(f"This operation was prepared for batches of at most {most_rows} rows.")
    return divmod(rows, steps)
