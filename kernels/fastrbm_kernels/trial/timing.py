"""The time of one step, with many steps to a call as in training."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

_STEPS, _CALL_SECONDS, _ROUNDS, _ALL_ROUNDS_SECONDS = (64, 16, 4, 1), 0.1, 7, 0.25


class Timing(NamedTuple):
    """Seconds for one step: the median over several calls, and the quartiles."""

    median: float
    q1: float
    q3: float


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def time_steps(call_of: Callable[[int], Callable[[], object]], device: torch.device) -> Timing:
    """`call_of(steps)` gives a call that takes so many steps."""

    def seconds(call: Callable[[], object]) -> float:
        wait_for(device)
        start = time.perf_counter()
        call()
        wait_for(device)
        return time.perf_counter() - start

    def warm(steps: int) -> tuple[Callable[[], object], float]:
        """A first call may compile, and a second capture a graph."""
        call = call_of(steps)
        return call, min(seconds(call) for _ in range(3))

    call, call_seconds = warm(1)
    steps = next((steps for steps in _STEPS if steps * call_seconds <= _CALL_SECONDS), 1)
    if steps > 1:
        call, call_seconds = warm(steps)
    rounds = min(max(int(_ALL_ROUNDS_SECONDS / call_seconds), 3), _ROUNDS)
    samples = [seconds(call) / steps for _ in range(rounds)]
    return Timing(*np.percentile(samples, [50, 25, 75]).tolist())
