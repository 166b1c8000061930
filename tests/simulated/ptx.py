"""Runs the compiled Triton and CUDA kernels on ptxrun, which executes PTX on a CPU. It must be on PYTHONPATH.

As a plugin: pytest -p simulated.ptx --capability 90 --multiprocessors 7 tests/test_conformance.py
"""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "0"  # before Triton is imported, and so that conftest.py leaves it

import ptxrun  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from fastrbm_kernels import job  # noqa: E402
from fastrbm_kernels.routes import CudaRoute  # noqa: E402
from fastrbm_kernels.routes.cuda import loader  # noqa: E402


def card():
    device = ptxrun.current()
    return job.Card(device.capability, device.multiprocessors, device.shared_memory, "ptxrun")


def _launch_cuda(kernel, blocks, shared_bytes, arguments):
    """fastrbm packs the arguments itself, so a wrong width is seen."""
    ptxrun.launch(
        ptxrun.compile_cuda(kernel.source, kernel.options, f"{kernel.name}.cu"),
        kernel.name,
        blocks,
        kernel.threads,
        [loader.packed(argument) for argument in arguments],
        shared_bytes,
        cooperative=kernel.cooperative,
        tensors=[argument for argument in arguments if isinstance(argument, torch.Tensor)],
    )


@contextmanager
def gpu(capability=90, multiprocessors=7, seed=0, **options):
    """Within it the CPU poses as this card, and every kernel launch runs the compiled code."""
    with ExitStack() as stack:
        device = stack.enter_context(ptxrun.gpu(capability, multiprocessors, seed, **options))
        stack.enter_context(patch.object(job, "card_of", lambda device: card()))
        stack.enter_context(patch.object(CudaRoute, "unavailable", lambda self, card: None))
        stack.enter_context(patch.object(loader, "launch", _launch_cuda))
        yield device


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, default=90, help="the card that ptxrun poses as")
    parser.addoption("--multiprocessors", type=int, default=7)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with gpu(item.config.option.capability, item.config.option.multiprocessors):
        return (yield)
