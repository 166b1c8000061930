"""Holds Ctrl-C and SIGTERM back until training is between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class StopRequest:
    number: int = 0

    def deliver(self) -> None:
        """SIGTERM becomes SystemExit, so that the caller's `finally` can still save the model."""
        if self.number:
            raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A second Ctrl-C is not held back. A signal that the program handles or ignores itself is left to it."""
    request, previous = StopRequest(), {}

    def hold(number: int, _frame: Any) -> None:
        if number == request.number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = request.number or number

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous[number] = signal.signal(number, hold)
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    request.deliver()
