"""The estimators and operators on each route's real kernels."""

import cuda_emulator
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_support import DEVICE, ON_GPU

from fastrbm import BernoulliRBM, ReluLayer, ReluRBM, ops
from fastrbm_kernels import routes
from fastrbm_kernels.cuda import loader
from fastrbm_kernels.plan import MOST_PROGRAMS, Card, plan_triton
from fastrbm_kernels.reference.random import PhiloxStream

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
SHORT = {"n_iter": 2, "random_state": 0, "precision": "highest"}


@pytest.fixture
def take(monkeypatch):
    """Chooses a route. The reference then draws the kernels' random stream, and a CPU emulates the CUDA kernels."""
    monkeypatch.setattr(routes, "_stream_type", lambda device: PhiloxStream)

    def choose(route):
        if route == "cuda" and ON_GPU:
            pytest.importorskip("cupy")
        elif route == "cuda":
            card = cuda_emulator.choose_device(monkeypatch)[1]
            monkeypatch.setattr(loader, "available", lambda: True)
            monkeypatch.setattr(routes, "card_of", lambda device: Card(card.capability, 1, card.shared_memory))
        monkeypatch.setenv("FASTRBM_ROUTE", route)

    return choose


@pytest.mark.parametrize(
    ("route", "model"),
    [
        ("triton", ReluRBM(9, batch_size=16, **SHORT)),
        ("triton", ReluLayer(batch_size=16, **SHORT)),
        ("triton", BernoulliRBM(9, batch_size=16, gibbs_steps=2, **SHORT)),
        ("cuda", ReluRBM(9, batch_size=1, **SHORT)),
    ],
)
def test_a_fit_on_the_kernels_equals_one_on_the_reference(route, model, take, digits):
    results = []
    for name in ("reference", route):
        take(name)
        results.append(model.fit(digits[:31, 16:40], digits[:31, 42:45] * 100).components_.copy())
    assert not np.array_equal(*results), "both fits took the same route"
    np.testing.assert_allclose(*results, rtol=0, atol=2e-4 * np.abs(results[0]).max())


def test_the_resident_kernel_draws_tritons_chains_in_training_and_sampling(take, monkeypatch):
    results, launches = [], []
    for route in ("triton", "cuda"):
        take(route)
        monkeypatch.setattr(
            loader, "submit", lambda *a, submit=loader.submit, **k: (launches.append(1), submit(*a, **k))
        )
        torch.manual_seed(0)
        data, model = torch.rand(20, 21, device=DEVICE), [torch.randn(s, device=DEVICE) for s in ((21, 9), (21,), (9,))]
        state, ones = ops.weighted_state(model, data.mean(0), 18), torch.ones(2, device=DEVICE)
        ops.weighted_updates(data, torch.arange(20, device=DEVICE), ones / 10, ones, state, ops.UpdateRule(3))
        results.append([*state, *ops.gibbs_sweeps(data, data.new_empty(20, 9), model, state.rng, 3)])
    assert launches
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_cuda_route_is_never_automatic_and_a_bad_choice_is_an_error(monkeypatch):
    monkeypatch.delenv("FASTRBM_ROUTE", raising=False)
    assert routes.route_for(DEVICE) == ("triton" if ON_GPU else "reference")
    monkeypatch.setenv("FASTRBM_ROUTE", "fast")
    with pytest.raises(ValueError, match="FASTRBM_ROUTE"):
        routes.route_for(DEVICE)


@given(st.integers(1, 10**6), st.integers(1, 9000), st.integers(1, 9000), st.booleans(), st.integers(1, 300))
def test_every_plan_has_a_whole_team_and_a_pipeline(rows, visible, hidden, highest, multiprocessors):
    plan = plan_triton(rows, visible, hidden, highest, Card(89, multiprocessors, 101376))
    assert 1 <= plan.members <= plan.programs <= min(multiprocessors, MOST_PROGRAMS)
    assert plan.tiles.stages >= 2
