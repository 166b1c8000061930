"""Data whose modes are far apart, and each row's mode."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import expit

ROWS, FLIP = 6000, 0.05
FOUR_SHARES = (0.6, 0.25, 0.1, 0.05)
Case = tuple[np.ndarray, np.ndarray]


def clusters(
    random: np.random.Generator, shares: tuple[float, ...], columns: int = 150, blocks: int = 0, coins: int = 0
) -> Case:
    """Noisy copies of random patterns.

    Each pattern has `blocks` sets of four columns that flip together in half of its rows. `coins` pairs of columns are
    the same toss in every pattern, which puts that many bits inside each mode.
    """
    modes = random.choice(len(shares), ROWS, p=np.array(shares) / sum(shares))
    rows = (random.random((len(shares), columns)) < 0.5)[modes] ^ (random.random((ROWS, columns)) < FLIP)
    block_columns = random.permuted(np.tile(np.arange(columns), (len(shares), 1)), axis=1)[modes, : 4 * blocks]
    rows[np.arange(ROWS)[:, None], block_columns] ^= (random.random((ROWS, blocks)) < 0.5).repeat(4, axis=1)
    return np.hstack([rows, (random.random((ROWS, coins)) < 0.5).repeat(2, axis=1)]), modes


def magnet(random: np.random.Generator, temperature: float, side: int = 12) -> Case:
    """A periodic Ising lattice, by heat-bath sweeps from an ordered start. Its modes are up and down."""
    spins = random.choice([-1, 1], (ROWS, 1, 1)) * np.ones((side, side), np.int8)
    squares = np.add.outer(np.arange(side), np.arange(side)) % 2
    for turn in range(120):
        neighbours = sum(np.roll(spins, step, axis) for axis in (1, 2) for step in (-1, 1))
        up = random.random(spins.shape) < expit(2 * neighbours / temperature)
        spins = np.where(squares == turn % 2, 2 * up - 1, spins).astype(np.int8)
    rows = spins.reshape(ROWS, -1) > 0
    return rows, (rows.mean(1) > 0.5).astype(int)


CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    "four clusters": partial(clusters, shares=FOUR_SHARES),
    "with blocks": partial(clusters, shares=FOUR_SHARES, blocks=6),
    "with 35 coins": partial(clusters, shares=FOUR_SHARES, coins=35),
    "ten clusters": partial(clusters, shares=(30, 20, 15, 10, 8, 6, 5, 3, 2, 1)),
    "twenty clusters": partial(clusters, shares=tuple(np.linspace(9, 1, 20))),
    "magnet": partial(magnet, temperature=1.9),
}
