"""Runs entrants in child processes: built and checked side by side, then timed one at a time."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

import psutil
import torch

from fastrbm_kernels.job import Job
from fastrbm_kernels.trial.child import BUILT
from fastrbm_kernels.trial.entrant import Entrant, Outcome, Status

_CHECKING_SHARE = 0.8  # of the time; the rest is for timing
# What a process with PyTorch and a CUDA context takes, on the host and on the card.
_HOST_BYTES, _CARD_BYTES = 2**30, 2**29


class _Child:
    """Puts (itself, answer) on `answers` for each answer, and (itself, None) when its process has ended."""

    def __init__(self, entrant: Entrant, device: torch.device, seconds: float, answers: SimpleQueue) -> None:
        request = pickle.dumps((device, torch.get_num_threads(), entrant))
        self.name = entrant.name
        self.built = False
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (stop closes it)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fastrbm_kernels.trial.child", str(seconds + 30)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # or Ctrl-C would reach it, and count as its crash
        )
        threading.Thread(target=self._listen, args=(answers,), daemon=True).start()
        self.send(request)

    def _listen(self, answers: SimpleQueue) -> None:
        assert self.process.stdout is not None
        with self.process.stdout, suppress(EOFError, pickle.UnpicklingError):
            while True:
                answers.put((self, pickle.load(self.process.stdout)))
        answers.put((self, None))

    def send(self, message: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # it has died, which the listener reports
            os.write(self.process.stdin.fileno(), message)

    def crash(self) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.errors.seek(0)
        last_words = self.errors.read().decode(errors="replace").strip().splitlines()[-1:]
        return Outcome(Status.CRASHED, ": ".join([f"exit status {self.process.returncode}", *last_words])[:300])

    def stop(self) -> None:
        """Its compilers go with it."""
        if self.errors.closed:
            return
        with suppress(OSError):
            if os.name == "posix":
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        for file in (self.process.stdin, self.errors):
            assert file is not None
            file.close()


def _room_for_children(job: Job) -> int:
    """How many can be checked at once. A check holds many copies of W, some in float64."""
    each = 24 * 4 * job.visible * job.hidden + 2**28
    host = psutil.virtual_memory().available
    if job.device.type != "cuda":
        return host // (_HOST_BYTES + each)
    return min(host // _HOST_BYTES, torch.cuda.mem_get_info(job.device)[0] // (_CARD_BYTES + each))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Trial:
    def __init__(self, job: Job, seconds: float, children: ExitStack) -> None:
        self.job, self.seconds, self.children = job, seconds, children
        self.start = time.monotonic()
        self.answers: SimpleQueue = SimpleQueue()
        self.outcomes: dict[str, Outcome] = {}

    def _next_outcome(self, awaited: list[_Child], deadline: float) -> _Child | None:
        """Records the next outcome from one of these children, and returns which. None if time runs out."""
        while True:
            try:
                child, answer = self.answers.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                return None
            if answer == BUILT:
                child.built = True
            elif child in awaited:
                self.outcomes[child.name] = answer or child.crash()
                return child

    def check(self, entrants: Sequence[Entrant], room: int) -> list[_Child]:
        """Returns the children that passed, which wait to be timed."""
        deadline = self.start + _CHECKING_SHARE * self.seconds
        at_once = max(_cores(), 2)  # so that one that hangs cannot keep all others out
        waiting, running, passed = deque(entrants), list[_Child](), list[_Child]()
        while waiting or running:
            while waiting and len(running) < at_once and (not running or len(running) + len(passed) < room):
                entrant = waiting.popleft()
                try:
                    running.append(_Child(entrant, self.job.device, self.seconds, self.answers))
                    self.children.callback(running[-1].stop)
                except OSError as error:
                    self.outcomes[entrant.name] = Outcome.of_error(error)
            child = self._next_outcome(running, deadline) if running else None
            if child is None:
                break
            running.remove(child)
            if self.outcomes[child.name].status == Status.PASSED:
                passed.append(child)
            else:
                child.stop()
        for child in running:
            child.stop()
            self.outcomes[child.name] = Outcome(Status.HUNG if child.built else Status.SLOW_BUILD)
        self.outcomes |= {entrant.name: Outcome(Status.SLOW_BUILD) for entrant in waiting}
        return passed

    def time(self, passed: list[_Child]) -> None:
        for done, child in enumerate(passed):
            left = self.start + self.seconds - time.monotonic()
            child.send(b"!")
            if child.process.poll() is not None:
                self.outcomes[child.name] = child.crash()
            elif self._next_outcome([child], time.monotonic() + max(left / (len(passed) - done), 2)) is None:
                self.outcomes[child.name] = Outcome(Status.HUNG, "while it was timed")
            child.stop()


def run_trial(job: Job, entrants: Sequence[Entrant], seconds: float) -> dict[str, Outcome]:
    """Each entrant's outcome, within about `seconds`. Those that come first start first. No child outlives the call."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return {entrant.name: Outcome(Status.FAILED, "there is no Python to start") for entrant in entrants}
    room = _room_for_children(job)
    if room < 1:
        return {entrant.name: Outcome(Status.NO_MEMORY) for entrant in entrants}
    with ExitStack() as children:
        trial = _Trial(job, seconds, children)
        trial.time(trial.check(entrants, room))
    return {entrant.name: trial.outcomes[entrant.name] for entrant in entrants}
