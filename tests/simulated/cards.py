"""Runs the GPU-only host code on stand_in_cuda, which poses as two CUDA cards. It must be on PYTHONPATH.

As a plugin: STAND_IN_CAPABILITY=75 pytest -p simulated.cards tests/test_ops.py
In a script, call `install` before making any tensor. `counts` tallies waits, operations, replays and contexts.

The graph route runs for real, and is the one that serves: the stand-in cannot run kernels or child processes.
"""

import os

import pytest
import stand_in_cuda as tool
import torch
from cuda_only_pytorch import add_products_with_fp32_sums, run_jiterator_source
from stand_in_cuda import counts

from fastrbm_kernels import routes

__all__ = ["counts", "install"]

_BEYOND = {
    "test_opcheck": "it traces with torch.compile's machinery",
}


class _Graph(tool._Graph):
    def pool(self):
        return id(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.capturing = self.capture()
        self.capturing.__enter__()

    def capture_end(self):
        self.capturing.__exit__(None, None, None)
        counts["captures"]["graph"] += 1

    def replay(self):
        counts["replays"]["graph"] += 1
        super().replay()


def _jiterator(source, name, by_reference, outputs, tensors, options):
    (card,) = {tool._card(tensor) for tensor in tensors}
    assert card == torch.cuda.current_device(), "the jiterator launches on the current device"
    tool._count("operations")
    with tool._setting(hidden=True):
        return tool._placed(tool._run(run_jiterator_source, (source, *tensors), {}), card)


def install(capability=90, cards=2):
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["TRITON_INTERPRET"] = "0"
    add_products_with_fp32_sums()
    tool._install_torch(capability, cards)
    torch.cuda.CUDAGraph = _Graph
    torch._C._cuda_jiterator_compile_and_launch_kernel = _jiterator
    routes.GraphRoute.variants = lambda self, job: self.fallbacks
    for route in (routes.TritonRoute, routes.CudaRoute):
        route.unavailable = lambda self, card: "the stand-in runs no kernels"


def pytest_load_initial_conftests():
    install(int(os.getenv("STAND_IN_CAPABILITY", "90")))


def pytest_runtest_setup(item):
    if reason := _BEYOND.get(item.originalname):
        pytest.skip(f"beyond the stand-in: {reason}")
