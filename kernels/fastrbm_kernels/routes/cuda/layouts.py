"""How sequential.cu and resident.cu spread a model over a card. A plan is None if the model does not fit."""

from dataclasses import dataclass
from functools import lru_cache

from fastrbm_kernels.job import Card

WARP = 32
# The side of a tensor core's left operand.
TILE = 16
# With at most this many threads in a block, each may have all 255 registers.
_FULL_REGISTER_THREADS = 256
# What the compiler fits in them with no spill: a thread's weights, plus so many for each of its rows and columns.
_TILE_REGISTERS, _ROW_REGISTERS, _COLUMN_REGISTERS = 176, 8, 0.5

# resident.cu draws a tile of units for this many chains at a time.
_GROUP = 32
# A lane keeps one register for each tile of a layer: (most tiles, threads that leave room for them).
_RESIDENT_THREADS = ((64, 384), (160, _FULL_REGISTER_THREADS))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class SequentialLayout:
    """One cluster of `blocks` blocks. Each thread keeps `rows` visible by `columns` hidden units of W."""

    blocks: int
    threads: int
    rows: int
    columns: int
    shared_bytes: int


@dataclass(frozen=True)
class ResidentLayout:
    """`teams` of `members` blocks each hold all of W, and run `crews` groups of chains at a time.

    Only `threads` is compiled in, and it depends on the model alone. Any number of chains is correct with any layout.
    """

    teams: int
    members: int
    crews: int
    threads: int
    shared_bytes: int
    scratch_bytes: int


def _largest_cluster(card: Card) -> int:
    if card.capability < 90 or card.multiprocessors < 16:
        return 1
    # A cluster lies within one of at most 8 processing clusters, which hold pairs of multiprocessors. Only the
    # data-centre cards allow 16, and a partition of one may have no processing cluster that large.
    return 16 if card.capability in (90, 100) and card.multiprocessors > 8 * 14 else 8


@lru_cache(maxsize=256)
def plan_sequential(visible: int, hidden: int, card: Card) -> SequentialLayout | None:
    """The smallest cluster whose registers hold W, since every block more makes each exchange longer."""
    rows = ceil_div(visible, _FULL_REGISTER_THREADS)
    warps = ceil_div(visible, rows * WARP)
    for blocks in (1, 2, 4, 8, 16):
        columns = ceil_div(hidden, blocks)
        slots = ceil_div(columns, WARP)
        registers = rows * columns + rows * _ROW_REGISTERS + columns * _COLUMN_REGISTERS
        # `Shared` in sequential.cu, which asserts this size.
        fours = 2 * blocks * ceil_div(visible, 4 * blocks) + warps + blocks
        shared_bytes = 16 * fours + 4 * WARP * (slots * (3 * warps + 2) + 3 * rows * warps)
        if blocks <= _largest_cluster(card) and registers <= _TILE_REGISTERS and shared_bytes <= card.shared_memory:
            return SequentialLayout(blocks, warps * WARP, rows, columns, shared_bytes)
    return None


def _resident_bytes(tiles: tuple[int, int], members: int) -> int:
    """The random stream, then for each tile that a member holds of either layer, its fp16 weights and fp32 biases."""
    layers = zip(tiles, reversed(tiles), strict=True)
    return 16 + sum(ceil_div(own, members) * TILE * (2 * TILE * other + 4) for own, other in layers)


@lru_cache(maxsize=256)
def plan_resident(chains: int, visible: int, hidden: int, card: Card) -> ResidentLayout | None:
    """As many teams as there is room and work for. Few chains get large teams, which have less to stage and draw."""
    tiles = ceil_div(visible, TILE), ceil_div(hidden, TILE)
    threads = next((threads for most, threads in _RESIDENT_THREADS if max(tiles) <= most), None)
    team_sizes = range(1, card.multiprocessors + 1)
    fewest = next((size for size in team_sizes if _resident_bytes(tiles, size) <= card.shared_memory), None)
    if threads is None or fewest is None:
        return None
    groups = max(1, ceil_div(chains, _GROUP))
    teams = min(groups, card.multiprocessors // fewest)  # a block to a multiprocessor, so that all run at once
    members = min(card.multiprocessors // teams, max(tiles))
    turns = ceil_div(groups, teams * (threads // WARP))
    crews = ceil_div(groups, teams * turns)
    mailbox_words = sum(4 * WARP * ceil_div(count, 4) for count in tiles)
    scratch_bytes = 4 * (4 + teams * crews * mailbox_words)
    return ResidentLayout(teams, members, crews, threads, _resident_bytes(tiles, members), scratch_bytes)
