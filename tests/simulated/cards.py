"""Runs the GPU-only host code on stand_in_cuda, which poses as two CUDA cards. It must be on PYTHONPATH.

As a plugin: STAND_IN_CAPABILITY=75 pytest -p simulated.cards tests/test_ops.py
In a script, call `install` before making any tensor. `counts` tallies waits, operations and contexts.
"""

import os

import stand_in_cuda
from stand_in_cuda import counts

__all__ = ["counts", "install"]


def install(capability=90, cards=2):
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["TRITON_INTERPRET"] = "0"
    stand_in_cuda._install_torch(capability, cards)


def pytest_load_initial_conftests():
    install(int(os.getenv("STAND_IN_CAPABILITY", "90")))
