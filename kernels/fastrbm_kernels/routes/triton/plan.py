"""Tile sizes and grids, as pure functions of the job and of the card's limits."""

import math
from dataclasses import dataclass, replace

from fastrbm_kernels.job import JUMPS, UPDATES, Card, Job, size_class
from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.state import Rule

# Per-program partial sums are added as one vector of this length.
MOST_PROGRAMS = 256
# Reductions and layout changes take shared memory beside the operand pipeline.
_SHARED_RESERVE = 20 * 1024
# Multiply-adds in one product, from which the products outweigh the barriers between them.
_BIG_PRODUCT = 2**32
# A tile holds two columns or more, since a call of Philox serves two.
MOST_CODES = 32
_TMA_SUFFIX = "-tma"


@dataclass(frozen=True)
class Tiles:
    """A pass makes rows x units tiles, `depth` inputs at a time. A gradient makes tiles of W, likewise."""

    rows: int
    units: int
    depth: int
    weight_rows: int
    weight_cols: int
    weight_depth: int
    warps: int
    stages: int


_TENSOR_CORE_TILES = {
    "small": Tiles(rows=32, units=32, depth=128, weight_rows=64, weight_cols=64, weight_depth=64, warps=4, stages=5),
    "medium": Tiles(rows=64, units=64, depth=64, weight_rows=64, weight_cols=64, weight_depth=64, warps=8, stages=5),
    "large": Tiles(rows=128, units=128, depth=64, weight_rows=128, weight_cols=128, weight_depth=64, warps=8, stages=4),
}
_FP32_TILES = {
    "small": Tiles(rows=32, units=32, depth=16, weight_rows=32, weight_cols=32, weight_depth=16, warps=4, stages=3),
    "medium": Tiles(rows=64, units=64, depth=16, weight_rows=64, weight_cols=64, weight_depth=16, warps=8, stages=2),
}


@dataclass(frozen=True)
class Plan:
    """`members` programs form a team that shares blocks of rows, and waits only for itself between passes."""

    tiles: Tiles
    tma: bool
    programs: int
    members: int


def padded(units: int) -> int:
    """Tensor cores read rows at full speed only when they are aligned."""
    return -(-units // 16) * 16


def slots_a_column(units: Mixed) -> int:
    """See columns.py."""
    return size_class(max([2, *units.groups]))


def _card(job: Job) -> Card:
    assert job.card is not None
    return job.card


def _within_registers(tiles: Tiles, job: Job, variant: str) -> Tiles:
    """Halves the widest tiles where they would spill. Only sm_90 with TMA has room, and not for a long epilogue."""
    published = isinstance(job.rule, Rule) and job.rule.name == "published"
    long_epilogue = published or job.operation == UPDATES or (job.tempered and job.clamped)
    if _card(job).capability == 90 and variant.endswith(_TMA_SUFFIX) and not long_epilogue:
        return tiles
    return replace(tiles, units=min(tiles.units, 64), weight_cols=min(tiles.weight_cols, 64))


def _tiles(job: Job, variant: str) -> Tiles:
    """With no more pipeline stages than the card's shared memory holds."""
    tiles = (_FP32_TILES if job.needs_fp32 else _TENSOR_CORE_TILES)[variant.removesuffix(_TMA_SUFFIX)]
    tiles = _within_registers(tiles, job, variant)
    if job.units:
        tiles = replace(tiles, units=max(tiles.units, 2 * slots_a_column(job.units)))
    pass_values = (tiles.rows + tiles.units) * tiles.depth
    gradient_values = (tiles.weight_rows + tiles.weight_cols) * tiles.weight_depth
    stage_bytes = (4 if job.needs_fp32 else 2) * max(pass_values, gradient_values)
    return replace(tiles, stages=min(tiles.stages, (_card(job).shared_memory - _SHARED_RESERVE) // stage_bytes))


def variants_for(job: Job) -> tuple[str, ...]:
    """The likeliest to be fastest first. Small tiles spread few rows over the card, and large ones load less."""
    rows = max(job.rows, job.chains)
    if job.operation == JUMPS:  # too small a share of any work to repay a choice
        names = ["small" if rows <= 256 else "medium"]
    elif rows <= 256:
        names = ["small", "medium"]
    elif job.needs_fp32 or job.units or rows <= 1024:
        names = ["medium", "small"]
    else:
        large = ["large" + _TMA_SUFFIX, "large"] if _card(job).capability >= 90 else ["large"]
        is_big = rows * job.visible * job.hidden >= _BIG_PRODUCT
        names = [*large, "medium"] if is_big else ["medium", *large]
    return tuple(name for name in names if _tiles(job, name).stages >= 2)


def _team_size(job: Job, tiles: Tiles, programs: int) -> int:
    """The smallest team that gives the busiest program the least work."""
    rows = job.rows / 4 if job.operation == JUMPS else job.chains or job.rows  # in a jump, only the scouts have teams
    blocks = math.ceil(rows / tiles.rows)

    places = job.units.columns * slots_a_column(job.units) if job.units else job.visible

    def longest_queue(members: int) -> int:
        tiles_up = math.ceil(job.hidden / tiles.units / members)
        tiles_down = math.ceil(places / tiles.units / members)
        return math.ceil(blocks / (programs // members)) * (tiles_up * job.visible + tiles_down * job.hidden)

    return min(range(1, programs + 1), key=longest_queue)


def plan_for(job: Job, variant: str) -> Plan:
    """The variant may be one that another rank's job was offered."""
    tiles = _tiles(job, variant)
    programs = min(_card(job).multiprocessors, MOST_PROGRAMS)
    return Plan(tiles, tma=variant.endswith(_TMA_SUFFIX), programs=programs, members=_team_size(job, tiles, programs))
