"""The CUDA layouts, and the parts of the loader that need no GPU."""

import os
import subprocess
import sys

import pytest
import torch
from cuda_emulator import CARDS
from hypothesis import given, settings
from hypothesis.strategies import integers, sampled_from

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import plan_resident, plan_sequential
from fastrbm_kernels.routes.cuda.resident import resident_kernel

cards, units = sampled_from(list(CARDS.values())), integers(1, 3000)


@settings(max_examples=300)
@given(units, units, cards)
def test_a_sequential_layout_covers_the_model_within_the_card(visible: int, hidden: int, card: Card) -> None:
    if layout := plan_sequential(visible, hidden, card):
        assert layout.rows * layout.threads >= visible and layout.blocks * layout.columns >= hidden
        assert layout.threads % 32 == 0 and layout.threads <= 256 and layout.shared_bytes <= card.shared_memory
        assert layout.blocks <= {80: 1, 89: 1, 90: 16, 100: 16, 120: 8}[card.capability]
    else:
        assert visible > 3072 or hidden > 6


@settings(max_examples=300)
@given(integers(0, 10**6), units, units, cards)
def test_a_resident_grid_runs_at_once_and_one_build_serves_all_chain_counts(
    chains: int, visible: int, hidden: int, card: Card
) -> None:
    layout, single = plan_resident(chains, visible, hidden, card), plan_resident(1, visible, hidden, card)
    assert (layout is None) == (single is None)
    if layout and single:
        assert 1 <= layout.teams * layout.members <= card.multiprocessors
        assert 1 <= layout.crews <= layout.threads // 32 and layout.shared_bytes <= card.shared_memory
        states = torch.empty(0, visible), torch.empty(0, hidden)
        assert resident_kernel(*states, layout) == resident_kernel(*states, single)


def test_what_does_not_fit_is_refused() -> None:
    partition, turing = Card(90, 16, 232448), Card(75, 40, 65536)
    assert plan_sequential(784, 512, CARDS[90]) and plan_sequential(784, 256, partition)
    assert plan_sequential(784, 513, CARDS[90]) is None and plan_sequential(784, 257, partition) is None
    assert plan_sequential(784, 500, CARDS[80]) is None
    assert plan_resident(1, 2560, 10, CARDS[90]) and plan_resident(1, 2561, 10, CARDS[90]) is None
    assert plan_resident(1, 2048, 2048, partition) is None and plan_resident(1, 8, 8, turing) is None


def test_importing_the_launchers_leaves_cupy_alone() -> None:
    code = "import sys; sys.modules['cupy'] = None; from fastrbm_kernels.routes.cuda import resident, sequential"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


def test_a_gpu_without_cupy_is_not_available(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert loader.available.__wrapped__() is False
