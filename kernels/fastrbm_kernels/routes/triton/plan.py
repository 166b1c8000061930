"""Tile sizes and grids, as pure functions of the shape and of the card's limits. Nothing is tuned at run time."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from fastrbm_kernels.job import Card

# Per-program partial sums are added as one vector of this length.
MOST_PROGRAMS = 256
# Reductions and layout changes take shared memory beside the operand pipeline.
_SHARED_RESERVE = 20 * 1024
# Multiply-adds in one product, past which launch gaps cost less than the one-launch kernel's register pressure.
_PHASE_BY_PHASE_WORK = 2**32


@dataclass(frozen=True)
class Tiles:
    """A pass makes rows x units tiles, `depth` inputs at a time. A gradient makes square tiles of W."""

    rows: int
    units: int
    depth: int
    weight_side: int
    weight_depth: int
    warps: int
    stages: int


SMALL = Tiles(rows=32, units=32, depth=128, weight_side=64, weight_depth=64, warps=4, stages=5)
MEDIUM = Tiles(rows=64, units=64, depth=64, weight_side=64, weight_depth=64, warps=8, stages=5)
LARGE = Tiles(rows=128, units=128, depth=64, weight_side=128, weight_depth=64, warps=8, stages=4)
FP32 = Tiles(rows=32, units=32, depth=16, weight_side=32, weight_depth=16, warps=4, stages=2)


@dataclass(frozen=True)
class Plan:
    """`members` programs form a team that shares blocks of rows, and waits only for itself between passes."""

    tiles: Tiles
    programs: int
    members: int
    fused: bool


def padded(units: int) -> int:
    """Tensor cores read rows at full speed only when they are aligned."""
    return -(-units // 16) * 16


def _fitted(tiles: Tiles, card: Card, operand_bytes: int) -> Tiles:
    stage = operand_bytes * max((tiles.rows + tiles.units) * tiles.depth, 2 * tiles.weight_side * tiles.weight_depth)
    return replace(tiles, stages=min(tiles.stages, (card.shared_memory - _SHARED_RESERVE) // stage))


def _team_size(rows: int, visible: int, hidden: int, tiles: Tiles, programs: int) -> int:
    """The smallest team that gives the busiest program the least work."""
    blocks = math.ceil(rows / tiles.rows)

    def longest_queue(members: int) -> int:
        up, down = (math.ceil(units / tiles.units / members) for units in (hidden, visible))
        return math.ceil(blocks / (programs // members)) * (up * visible + down * hidden)

    return min(range(1, programs + 1), key=longest_queue)


@lru_cache(maxsize=1024)
def plan_triton(rows: int, visible: int, hidden: int, highest: bool, card: Card) -> Plan:
    """The launch for `rows` rows or chains. There are few tile sizes, so that a new batch size seldom compiles."""
    large = rows > 1024 and rows * visible * hidden >= _PHASE_BY_PHASE_WORK
    tiles = FP32 if highest else LARGE if large else SMALL if rows <= 256 else MEDIUM
    programs = min(card.multiprocessors, MOST_PROGRAMS)
    members = _team_size(rows, visible, hidden, tiles, programs)
    return Plan(_fitted(tiles, card, 4 if highest else 2), programs, members, fused=tiles is not LARGE)
