"""Runs the compiled Triton and CUDA kernels on ptxrun, which executes PTX on a CPU. It must be on PYTHONPATH.

As a plugin: pytest -p simulated.ptx --capability 90 --multiprocessors 7 tests/test_conformance.py
"""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "0"  # before Triton is imported, and so that conftest.py leaves it

import ptxrun  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from cuda_only_pytorch import add_products_with_fp32_sums  # noqa: E402

from fastrbm_kernels import job, select  # noqa: E402
from fastrbm_kernels.routes import CudaRoute  # noqa: E402
from fastrbm_kernels.routes.cuda import loader  # noqa: E402
from fastrbm_kernels.trial import processes, verdicts  # noqa: E402
from fastrbm_kernels.trial.entrant import Entrant  # noqa: E402
from fastrbm_kernels.trial.timing import Timing  # noqa: E402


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


@dataclass
class _Simulated:
    """An entrant whose own process poses as the card too. Its time is the count of instructions in a step."""

    entrant: Entrant
    card: job.Card

    @property
    def name(self):
        return self.entrant.name

    def _on_the_card(self, action):
        with gpu(self.card.capability, self.card.multiprocessors) as device:
            action()
        return sum(run.instructions for run in device.runs)

    def build(self):
        self._on_the_card(self.entrant.build)

    def check(self):
        self._on_the_card(self.entrant.check)

    def time(self):
        return Timing(*[1e-12 * self._on_the_card(self.entrant.build)] * 3)


def _run_trial(work, entrants, seconds):
    return processes.run_trial(work, [_Simulated(entrant, work.card) for entrant in entrants], 100 * seconds)


def _candidates(work, all_candidates=select.candidates):
    """ptxrun does not know TMA, and torch.compile would build for the CPU."""
    return [candidate for candidate in all_candidates(work) if not candidate.variant.endswith(("tma", "compiled"))]


@contextmanager
def gpu(capability=90, multiprocessors=7, seed=0, **options):
    """Within it the CPU poses as this card, and every kernel launch runs the compiled code."""
    add_products_with_fp32_sums()
    with ExitStack() as stack:
        device = stack.enter_context(ptxrun.gpu(capability, multiprocessors, seed, **options))
        stack.enter_context(patch.object(job, "card_of", lambda device: card()))
        stack.enter_context(patch.object(CudaRoute, "unavailable", lambda self, card: None))
        stack.enter_context(patch.object(loader, "launch", _launch_cuda))
        stack.enter_context(patch.object(verdicts, "run_trial", _run_trial))
        stack.enter_context(patch.object(select, "candidates", _candidates))
        yield device


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, default=90, help="the card that ptxrun poses as")
    parser.addoption("--multiprocessors", type=int, default=7)
    parser.addoption("--data", help="a folder with mnist.npz, for the fits in test_fits.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with gpu(item.config.option.capability, item.config.option.multiprocessors):
        return (yield)
