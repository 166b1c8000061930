"""One seed, and the separate random streams under it."""

from enum import IntEnum
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


class Purpose(IntEnum):
    """The numbers are part of every seeded result, so they never change."""

    START = 0
    SHUFFLE = 1
    PROBE = 2
    HOLD_OUT = 3
    EXCHANGE = 4
    SAMPLE = 5
    ANNEAL = 6
    BALANCE = 7


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**63:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    return np.random.default_rng((seed, purpose, *counters))
