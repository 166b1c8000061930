"""resident.cu against the float64 reference: on the GPU if there is one, and otherwise emulated."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import Fenced, choose_device, require_fit
from torch import Tensor

from fastrbm_kernels.reference.gibbs import gibbs_sweeps
from fastrbm_kernels.reference.random import philox_uniforms
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import plan_resident
from fastrbm_kernels.routes.cuda.resident import resident_sweeps
from fastrbm_kernels.state import Parameters

# Both halves of the seed count, and the draw number carries into its upper half during the first sweep.
SEED, DRAW = -0x1234_5678_9ABC_DEF1, 2**32 - 1
# A probability this close to its uniform may fall on either side in fp32, which tensor cores truncate.
NEAR_TIE = 5e-5
AWKWARD = 70, 37


class Sampler:
    """A random model and chains, on the device under test, which is cut down to `multiprocessors`."""

    def __init__(
        self,
        monkeypatch: pytest.MonkeyPatch,
        chains: int,
        visible: int,
        hidden: int,
        multiprocessors: int,
        dtypes: tuple[torch.dtype, torch.dtype] = (torch.float32, torch.float32),
        shared_memory: int = 2**20,
    ) -> None:
        device, card = choose_device(monkeypatch)
        card = replace(
            card,
            multiprocessors=min(multiprocessors, card.multiprocessors),
            shared_memory=min(shared_memory, card.shared_memory),
        )
        layout = require_fit(plan_resident(chains, visible, hidden, card))
        torch.manual_seed(0)
        self.layout, self.fenced = layout, Fenced(device)
        weight = torch.randn(visible, hidden) * 4 / (visible + hidden) ** 0.5
        self.parameters = Parameters(*map(self.fenced, (weight, torch.randn(visible), torch.randn(hidden))))
        self.visible = self.fenced(torch.randint(2, (chains, visible)).to(dtypes[0]))
        self.hidden = self.fenced(torch.full((chains, hidden), 7).to(dtypes[1]))
        self.rng = self.fenced(torch.tensor([SEED, DRAW]))

    def sweep(self, sweeps: int = 1, first_chain: int = 0) -> None:
        resident_sweeps(self.visible, self.hidden, self.parameters, self.rng, sweeps, first_chain, self.layout)

    def rounded_parameters(self) -> Parameters:
        weight, *biases = self.parameters
        return Parameters(*(tensor.cpu().double() for tensor in (weight.half(), *biases)))

    def check_one_sweep(self, first_chain: int = 0) -> None:
        """Each layer is checked given the kernel's own other layer, so that a near-tie cannot fork a chain."""
        before, draw = self.visible.cpu().double(), int(self.rng[1])
        self.sweep(1, first_chain)
        weight, visible_bias, hidden_bias = self.rounded_parameters()
        visible, hidden = self.visible.cpu().double(), self.hidden.cpu().double()
        check_draw(hidden, before @ weight + hidden_bias, draw, first_chain)
        check_draw(visible, hidden @ weight.T + visible_bias, draw + 1, first_chain)
        assert self.rng.tolist() == [SEED, draw + 2] and self.fenced.intact()

    def equals(self, other: "Sampler") -> bool:
        return all(torch.equal(getattr(self, name), getattr(other, name)) for name in ("visible", "hidden", "rng"))


def check_draw(states: Tensor, logits: Tensor, draw: int, first_chain: int) -> None:
    margin = logits.sigmoid() - philox_uniforms(SEED, draw, first_chain, logits)
    clear = margin.abs() > NEAR_TIE
    assert clear.double().mean() > 0.999
    assert torch.equal(states[clear], (margin > 0).double()[clear])


@pytest.mark.parametrize(
    ("chains", "visible", "hidden", "multiprocessors", "dtypes"),
    [
        (33, 784, 500, 16, (torch.float16, torch.float16)),
        (5, 805, 100, 13, (torch.uint8, torch.bfloat16)),
        (17, 19, 1100, 3, (torch.bfloat16, torch.uint8)),
        (40, 1, 1, 4, (torch.bool, torch.bool)),
    ],
)
def test_shapes_and_state_types(
    monkeypatch: pytest.MonkeyPatch,
    chains: int,
    visible: int,
    hidden: int,
    multiprocessors: int,
    dtypes: tuple[torch.dtype, torch.dtype],
) -> None:
    Sampler(monkeypatch, chains, visible, hidden, multiprocessors, dtypes).check_one_sweep()


# From one chain in a large team to crews that take several turns, with and without warps left over.
@pytest.mark.parametrize(("chains", "multiprocessors"), [(1, 8), (31, 2), (150, 2), (150, 7), (1100, 2), (2500, 5)])
def test_any_chain_count_and_first_chain(monkeypatch: pytest.MonkeyPatch, chains: int, multiprocessors: int) -> None:
    sampler = Sampler(monkeypatch, chains, *AWKWARD, multiprocessors, shared_memory=11_000)  # teams of 2 or more
    sampler.check_one_sweep(first_chain=48)
    sampler.check_one_sweep(first_chain=2**32 + 16)


def test_swapped_layers_read_a_transposed_weight(monkeypatch: pytest.MonkeyPatch) -> None:
    sampler = Sampler(monkeypatch, 50, *AWKWARD, multiprocessors=4)
    weight = sampler.fenced(sampler.parameters.weight.T.repeat_interleave(2, dim=1))[:, ::2].T
    assert weight.stride() == (2, 2 * AWKWARD[0])
    sampler.parameters = sampler.parameters._replace(weight=weight)
    sampler.check_one_sweep()


@pytest.mark.parametrize("sweeps", [2, 5])
def test_many_sweeps_equal_single_ones_whatever_the_layout(monkeypatch: pytest.MonkeyPatch, sweeps: int) -> None:
    together = Sampler(monkeypatch, 1100, *AWKWARD, multiprocessors=3, shared_memory=7_000)
    apart = Sampler(monkeypatch, 1100, *AWKWARD, multiprocessors=4)
    assert together.layout.members == 3 and together.layout.crews * 32 < 1100 and apart.layout.members == 1
    together.sweep(sweeps)
    for _ in range(sweeps):
        apart.check_one_sweep()
    assert together.equals(apart)


def test_chains_follow_the_reference(monkeypatch: pytest.MonkeyPatch) -> None:
    sampler = Sampler(monkeypatch, 100, *AWKWARD, multiprocessors=12)
    visible, hidden, rng = (tensor.cpu().clone() for tensor in (sampler.visible, sampler.hidden, sampler.rng))
    gibbs_sweeps(visible, hidden, sampler.rounded_parameters(), rng, 20, first_chain=16)
    sampler.sweep(20, first_chain=16)
    forked = (sampler.visible.cpu() != visible).any(1) | (sampler.hidden.cpu() != hidden).any(1)
    assert forked.sum() <= 1 and torch.equal(sampler.rng.cpu(), rng)


def test_extreme_logits_are_certain(monkeypatch: pytest.MonkeyPatch) -> None:
    sampler = Sampler(monkeypatch, 64, *AWKWARD, multiprocessors=2)
    for bias in sampler.parameters[1:]:
        bias.copy_(1e4 * bias.sign())
    sampler.sweep()
    assert (sampler.visible == (sampler.parameters.visible_bias > 0)).all()
    assert (sampler.hidden == (sampler.parameters.hidden_bias > 0)).all()


def test_no_chains_still_advance_the_stream(monkeypatch: pytest.MonkeyPatch) -> None:
    sampler = Sampler(monkeypatch, 0, *AWKWARD, multiprocessors=2)
    sampler.sweep(3)
    assert sampler.rng.tolist() == [SEED, DRAW + 6] and sampler.fenced.intact()


@pytest.mark.gpu
@pytest.mark.skipif(not loader.available(), reason="needs a GPU with CuPy")
@pytest.mark.parametrize("chains", [128, 2000, 20_000])
def test_a_replayed_graph_draws_afresh_on_the_whole_card(monkeypatch: pytest.MonkeyPatch, chains: int) -> None:
    direct, replayed = (Sampler(monkeypatch, chains, 784, 500, multiprocessors=1024) for _ in range(2))
    direct.check_one_sweep()
    direct.sweep(100)
    replayed.sweep()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture is on a side stream, so this also shows that the current one is used
        replayed.sweep(50)
    graph.replay()
    graph.replay()
    assert replayed.equals(direct)
