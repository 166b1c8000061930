"""Routes that are the reference, but slower or broken on purpose. Trials import them in other processes too."""

import ctypes
import os
import time
from dataclasses import dataclass

import torch

from fastrbm_kernels import reference
from fastrbm_kernels.route import Route


@dataclass(frozen=True)
class MadeUp(Route):
    """`name` says what is wrong with it, if anything."""

    name: str
    delay: float = 0.0
    fallbacks: tuple[str, ...] = ()
    loading_seconds: float = 0.0
    home_process: int = 0

    def refuses(self, job):
        return "it is made to" if self.name == "refusing" else None

    def start_seconds(self, variant):
        return self.loading_seconds

    def prepare(self, job, variant):
        if self.name == "unbuildable" or (self.name == "homesick" and os.getpid() == self.home_process):
            raise RuntimeError("no such\ninstruction")
        if self.name == "endless build":
            time.sleep(1000)
        calls = iter(range(10**9))

        def run(*arguments):
            call = next(calls)
            if not self.fallbacks:
                print("a compiler's chatter")
            time.sleep(self.delay)
            if self.name == "crashing":
                ctypes.string_at(0)
            if self.name == "hanging" and call:
                time.sleep(1000)
            if self.name == "starved":
                raise torch.OutOfMemoryError("CUDA out of memory")
            result = getattr(reference, job.operation)(*arguments)
            if self.name == "wrong":
                arguments[4].weight[:, -1] *= 1.01
            return result

        return run
