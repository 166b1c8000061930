"""Sweeps of a Potts model, beside the same under torch.compile. Each result is checked before it is timed."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm import ops
from fastrbm.inference.sweeps import checked_sweeps_job
from fastrbm_kernels import select
from fastrbm_kernels.baseline import by_hand
from fastrbm_kernels.baseline.entries import Entry, as_graph, fast_type, starting_model
from fastrbm_kernels.mixed import Mixed

LETTERS = 21
# Chains, sites and hidden units.
SIZES = [(128, 31, 100), (2000, 31, 100), (2000, 250, 500)]


def _fastrbm(codes: Tensor, model: ops.Parameters, sweeps: int) -> Entry:
    units, rng = Mixed(groups=(LETTERS,) * codes.shape[1]), ops.random_state(0, codes.device)
    visible, hidden = units.expand(codes).bool(), codes.new_empty(len(codes), len(model.hidden_bias), dtype=torch.bool)
    sweep = select.choose(checked_sweeps_job(model, len(codes), torch.bool, "auto", units=units)).run
    return Entry(
        lambda: sweep(visible, hidden, model, rng, sweeps, None, None, 0),
        [visible],
        lambda: units.contract(visible.float()),
    )


def _compiled(codes: Tensor, model: ops.Parameters, sweeps: int) -> Entry:
    """On a GPU: in 16 bits, padded, and replayed as a CUDA graph."""
    more_visible, more_hidden = (-size % 16 * codes.is_cuda for size in model.weight.shape)
    dtype = fast_type(codes.device) if codes.is_cuda else torch.float32
    operand = pad(model.weight, (0, more_hidden, 0, more_visible)).to(dtype)
    biases = model.visible_bias.view(-1, LETTERS), pad(model.hidden_bias, (0, more_hidden))
    codes, sweep = codes.clone(), torch.compile(by_hand.potts_sweep, fullgraph=True, dynamic=False)

    def run() -> None:
        for _ in range(sweeps):
            sweep(codes, operand, *biases)

    return Entry(as_graph(run, [codes], codes.device), [codes], lambda: codes)


ENTRANTS: dict[str, Callable[[Tensor, ops.Parameters, int], Entry]] = {"fastrbm": _fastrbm, "compiled": _compiled}


def check(name: str, codes: Tensor, model: ops.Parameters) -> None:
    """One sweep must give the letters' probabilities in float64."""
    entry, exact = ENTRANTS[name](codes, model, 1), model.to(torch.float64)
    entry.run()
    units = Mixed(groups=(LETTERS,) * codes.shape[1])
    hidden = exact.hidden_sums(units.expand(codes).double()).sigmoid().bernoulli()
    expected, got = units.mean(exact.visible_sums(hidden)).mean(0), units.expand(entry.result()).double().mean(0)
    assert (got - expected).square().mean() < 2 / (LETTERS * len(codes))  # twice the sampling variance


@pytest.mark.parametrize("name", ENTRANTS)
@pytest.mark.parametrize(("chains", "sites", "hidden"), SIZES)
def bench_potts(chains: int, sites: int, hidden: int, name: str, device: torch.device, timer: Any) -> None:
    model = starting_model(sites * LETTERS, hidden, device)
    model = model._replace(visible_bias=torch.linspace(-2, 2, LETTERS, device=device).repeat(sites))
    codes = torch.randint(LETTERS, (chains, sites), generator=torch.Generator().manual_seed(0)).to(device, torch.uint8)
    check(name, codes, model)

    products = 2 * 10**12 if device.type == "cuda" else 4 * 10**9
    sweeps = min(max(products // (2 * chains * model.weight.numel()), 1), 200)
    entry = ENTRANTS[name](codes, model, sweeps)
    entry.run()
    entry.run()  # a second call may capture a graph
    timer("Potts sweep", f"{chains} chains, {sites} sites, {hidden} hidden", name, entry.run, per=sweeps)
