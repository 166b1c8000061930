"""Shares a kernel's tasks between threads.

Every thread runs the whole kernel, whose work is a sequence of phases, each of some tasks. In each phase a thread
takes its own range of them, whose data its cache may still hold, and then whatever the others have not got to. So a
thread that starts late holds nobody up, and the result does not depend on which thread did what.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import llvmlite.binding
import numpy as np
import torch
from numba import types

from fastrbm_kernels.routes.cpu.compiler import Kernel, helper
from fastrbm_kernels.routes.cpu.instructions import I32, I64, Argument, Value, Writer, primitive

# Waking a thread repays so many multiply-adds in a call, and waiting for it so many in a step.
LEAST_OF_A_CALL, LEAST_OF_A_STEP = 2 * 10**7, 4 * 10**5
_SPINS_BEFORE_YIELDING = 4000
# A row of counts fills two cache lines. Row 0 counts the finished tasks, and row 1 + n has range n's next task.
_ROW = 16
# A thread's own counts. Tasks are numbered on from phase to phase.
_TASK, _PHASE_START, _IS_BUSY, _RANGES_DONE = range(4)

_yield = ctypes.windll.kernel32.SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
llvmlite.binding.add_symbol("fastrbm_yield", ctypes.cast(_yield, ctypes.c_void_p).value)


class Seat(NamedTuple):
    number: int
    shared: np.ndarray
    own: np.ndarray


@primitive(types.void)
def _count_up(code: Writer, counts: Argument, place: Argument) -> None:
    code.atomic_rmw("add", code.address(counts, place), I64(1), "release")


@primitive(types.boolean)
def _swap_count(code: Writer, counts: Argument, place: Argument, seen: Argument, new: Argument) -> Value:
    """False if another thread has changed it since."""
    return code.extract_value(code.cmpxchg(code.address(counts, place), seen.value, new.value, "monotonic"), 1)


@primitive(types.int64)
def _read_count(code: Writer, counts: Argument, place: Argument) -> Value:
    return code.load_atomic(code.address(counts, place), "acquire", 8)


@primitive(types.int32)
def _let_others_run(code: Writer) -> Value:
    return code.intrinsic("fastrbm_yield", I32)


@helper
def task_of(seat: Seat) -> int:
    """The number, within its phase, of the task that this thread has taken."""
    return seat.own[_TASK]


@helper
def take_task(seat: Seat, tasks: int) -> bool:
    """Finishes this thread's task, and takes another in a phase of so many. False if it must go on to the next phase.

    All threads must ask for the same phases, so those cannot depend on anything that a task works out.
    """
    number, shared, own = seat
    threads, phase_start = len(shared) - 1, own[_PHASE_START]
    if own[_IS_BUSY]:
        _count_up(shared, (0, 0))
    spins = 0
    while not own[_IS_BUSY] and _read_count(shared, (0, 0)) < phase_start:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _let_others_run()

    while own[_RANGES_DONE] < threads:
        owner = (number + own[_RANGES_DONE]) % threads
        seen = _read_count(shared, (1 + owner, 0))
        task = max(seen - phase_start, -(-tasks * owner // threads))
        if task >= -(-tasks * (owner + 1) // threads):
            own[_RANGES_DONE] += 1
        elif _swap_count(shared, (1 + owner, 0), seen, phase_start + task + 1):
            own[_TASK], own[_IS_BUSY] = task, True
            return True
    own[_PHASE_START], own[_IS_BUSY], own[_RANGES_DONE] = phase_start + tasks, False, 0
    return False


def threads_for(multiply_adds: int) -> int:
    """As many of those that PyTorch may use as steps of this size can keep busy."""
    return max(min(torch.get_num_threads(), multiply_adds // LEAST_OF_A_STEP), 1)


@cache
def _openmp_team() -> Any:
    """The function that starts PyTorch's own threads, where there is one.

    They spin for a while after each of its operations, so other threads would have to fight them for the cores.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if sys.platform == "linux" else None


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "fastrbm-cpu")


def _on_openmp_threads(jobs: list[Callable[[], None]]) -> None:
    caller, errors, others = threading.get_ident(), [], iter(jobs[1:])

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def member(_: int) -> None:
        try:
            (jobs[0] if threading.get_ident() == caller else next(others))()
        except BaseException as error:  # Ctrl-C, which cannot pass through C
            errors.append(error)

    _openmp_team()(member, None, len(jobs), 0)
    if errors:
        raise errors[0]


def _on_own_threads(jobs: list[Callable[[], None]]) -> None:
    others: list[Future[None]] = []
    try:
        others.extend(map(_pool(os.getpid()).submit, jobs[1:]))
        jobs[0]()
    finally:
        for other in others:
            if not other.cancel():
                other.result()


def run(kernel: Kernel, work: Any, scratches: Sequence[Any], multiply_adds: int) -> None:
    """Calls `kernel(seat, work, scratch)` on a thread for each scratch, or on fewer if the call is short."""
    threads = min(len(scratches), max(multiply_adds // LEAST_OF_A_CALL, 1))
    counts = np.zeros((1 + 2 * threads, _ROW), np.int64)
    seats = [Seat(number, counts[: 1 + threads], own) for number, own in enumerate(counts[1 + threads :])]
    if threads == 1:
        kernel(seats[0], work, scratches[0])
        return
    # With no tasks left, this only compiles it: here, where Ctrl-C is heard.
    kernel(Seat(0, np.full((2, _ROW), 2**62), np.zeros(_ROW, np.int64)), work, scratches[0])
    jobs: list[Callable[[], None]] = [
        partial(kernel, seat, work, scratch) for seat, scratch in zip(seats, scratches, strict=False)
    ]
    (_on_openmp_threads if _openmp_team() else _on_own_threads)(jobs)
