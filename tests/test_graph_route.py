"""What is particular to the graph route: its noise kernel, its graphs and its compiled variant."""

import shutil
from functools import partial

import pytest
import torch
from cuda_only_pytorch import run_jiterator_source
from hypothesis import given
from hypothesis import strategies as st
from route_support import place_of

from fastrbm_kernels.job import Card
from fastrbm_kernels.route import Candidate
from fastrbm_kernels.routes import GraphRoute
from fastrbm_kernels.routes.graph import noise, replay
from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.entrant import RouteEntrant
from fastrbm_kernels.trial.problems import DRAW, SEED, Maker

FUSED_JOBS = {
    "step": {"kind": "steps"},
    "published layer's step": {"kind": "steps", "rule": Rule("published"), "target_type": torch.float32},
    "update": {"kind": "updates", "rule": UpdateRule(2, l1=1, l2=1)},
    "tempered sweep": {"kind": "sweeps", "tempered": True, "clamped": True},
}


@pytest.fixture
def place(request):
    return place_of(GraphRoute(), request)


@given(st.integers(1, 10**4), st.integers(2, 3000), st.integers(0, 100))
def test_graph_lengths_cover_the_steps_with_few_graphs(steps, products, longest):
    lengths = list(replay.graph_lengths(steps, products, longest))
    assert sum(lengths) == steps and set(lengths) <= {1, 4, 16, 64}
    assert max(lengths) <= max(longest, 1) and all(lengths.count(n) < 4 for n in set(lengths) - {max(lengths)})


def test_the_noise_kernel_draws_the_packages_stream(place, monkeypatch):
    if place.device.type == "cpu":
        if shutil.which("g++") is None:
            pytest.skip("needs a GPU or g++")
        monkeypatch.setattr(noise, "_kernel", lambda: partial(run_jiterator_source, noise.SOURCE))
    seed, draws = torch.tensor(SEED, device=place.device), torch.arange(DRAW - 1, DRAW + 2, device=place.device)
    chains, bias = torch.arange(16, 61, device=place.device), torch.linspace(-3, 3, 25, device=place.device)[1:]
    got, wanted = (make(seed, draws, chains, bias) for make in (noise.in_one_kernel, noise.in_plain_pytorch))
    assert got.shape == (3, 45, 24)
    torch.testing.assert_close(got, wanted, rtol=0, atol=4e-6)


def test_pytorch_finds_the_noise_kernel_in_its_source():
    assert noise._kernel().kernel_name == "fastrbm_thresholds"


@pytest.mark.parametrize("capability", [60, 70, 75])
@pytest.mark.parametrize("kind", ["steps", "updates"])
def test_older_cards_get_operands_that_they_can_multiply(place, kind, capability, monkeypatch):
    types, multiply = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda left, *a, **k: (types.add(left.dtype), multiply(left, *a, **k))[1])
    job = place.job(kind)._replace(card=Card(capability, 40, 65536))
    place.route.prepare(job, "uncaptured")(*Maker(job).call(1, 8, 8))
    assert types == {torch.float16 if kind == "updates" and capability >= 70 else torch.float32}


@pytest.mark.parametrize("name", FUSED_JOBS)
def test_the_compiled_variant_is_traced_once_for_all_sizes_and_numbers(place, name, monkeypatch):
    if place.card.name == "Stand-in":
        pytest.skip("needs torch.compile")
    traces, compile_ = [], torch.compile

    def count(graph, inputs):
        traces.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_(f, backend=count, **rest))
    job = place.job(**FUSED_JOBS[name])
    entrant = RouteEntrant(Candidate(place.route, "compiled"), job)
    entrant.build()
    entrant.check()
    for rows, chains in [(7, 9), (1, 1), (32, 2)]:
        call = Maker(job).call(2, rows, chains)
        if job.rule is not None:
            numbers = {"l1": 0.3} if isinstance(job.rule, UpdateRule) else {"negative_slope": 0.2}
            call = call._replace(rule=call.rule._replace(**numbers))
        entrant.operation(*call)
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step", "update", "tempered sweep"])
def test_inductor_compiles_it_to_the_references_values(place, name):
    """On a CPU, Inductor has no 16-bit product with fp32 sums."""
    job = place.job(**FUSED_JOBS[name], highest=place.device.type == "cpu")
    checks.check(place.route.prepare(job, "compiled"), job)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FUSED_JOBS, "sweep", "passes"])
def test_graphs_give_the_bits_of_direct_calls(place, name, monkeypatch):
    job = place.job(**FUSED_JOBS.get(name, {"kind": name.removesuffix("s") + "s"}))
    call, results = Maker(job).call(21, *checks.checked_sizes(job)), []
    for most_values in (0, replay._MOST_VALUES):
        monkeypatch.setattr(replay, "_MOST_VALUES", most_values)
        monkeypatch.setattr(replay, "_graphs", type(replay._graphs)())
        operation, own = place.route.prepare(job, "plain"), checks.copied(call)
        results.append([[operation(*own) for _ in range(3)], own])
        assert bool(replay._graphs) == bool(most_values)
    direct, replayed = ([tensor for _, tensor in checks.named_tensors(result)] for result in results)
    torch.testing.assert_close(replayed, direct, rtol=0, atol=0)


@pytest.mark.gpu
def test_models_of_one_shape_do_not_share_a_graphs_state(place):
    job = place.job("steps")
    operation, calls = place.route.prepare(job, "plain"), [Maker(job, seed).call(4, 8, 0) for seed in (0, 1)]
    alone = checks.copied(calls[1])
    for _ in range(3):
        for call in (*calls, alone):
            operation(*call)
    torch.testing.assert_close(list(calls[1].state), list(alone.state), rtol=0, atol=0)
    assert not torch.equal(calls[0].state.weight, calls[1].state.weight)
