"""The baselines, each set up to take a number of steps of one kind of work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm_kernels.baseline import by_hand
from fastrbm_kernels.job import Job
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.trial.checks import Mismatch
from fastrbm_kernels.trial.timing import Timing, time_steps

# Sweeps in an update.
PCD_SWEEPS = {"PCD-1": 1, "PCD-100": 100}
WORKS = ("ReLU step", "published step", "sweep", *PCD_SWEEPS)


class Entry(NamedTuple):
    """`run` changes the tensors in `state`. `result` gives the chains for a sweep, and else the parameters."""

    run: Callable[[], Any]
    state: list[Tensor]
    result: Callable[[], Any]


def binary_rows(count: int, width: int, device: torch.device | str = "cpu") -> Tensor:
    """Noisy copies of ten patterns, so that there is something to learn."""
    random = torch.Generator().manual_seed(0)
    chances = (torch.rand(10, width, generator=random) < 0.2) * 0.8 + 0.05
    return (torch.rand(count, width, generator=random) < chances[torch.arange(count) % 10]).to(device, torch.float32)


def starting_model(visible: int, hidden: int, device: torch.device) -> Parameters:
    weight = torch.randn(visible, hidden, generator=torch.Generator().manual_seed(1)) / (visible**0.5 + hidden**0.5)
    return Parameters(*(tensor.to(device) for tensor in (weight, torch.zeros(visible), torch.zeros(hidden))))


def fast_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def as_graph(run: Callable[[], Any], state: list[Tensor], device: torch.device) -> Callable[[], Any]:
    if device.type != "cuda":
        return run
    start, side, graph = [tensor.clone() for tensor in state], torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        run()
    torch.cuda.synchronize(device)
    with torch.cuda.graph(graph, stream=side):
        run()
    for tensor, before in zip(state, start, strict=True):
        tensor.copy_(before)
    return graph.replay


def _by_hand(work: str, x: Tensor, model: Parameters, steps: int, compile_it: bool) -> Entry:
    (visible, hidden), fast = model.weight.shape, compile_it and x.is_cuda
    more_visible, more_hidden = (-visible % 16, -hidden % 16) if fast else (0, 0)
    off = 0.0 if "step" in work else -30.0  # the bias that keeps a padding unit at 0
    w = pad(model.weight, (0, more_hidden, 0, more_visible))
    bv, bh = pad(model.visible_bias, (0, more_visible), value=off), pad(model.hidden_bias, (0, more_hidden), value=off)
    x = pad(x, (0, more_visible)).to(fast_type(x.device) if fast and len(x) > 1 else torch.float32)
    h, zeros = x.new_zeros(len(x), len(bh)), [torch.zeros_like(tensor) for tensor in (w, bv, bh, bh)]
    ways: dict[str, tuple[Callable[..., None], list[Tensor]]] = {
        "ReLU step": (by_hand.stable_step, [x, w, bv, bh, *zeros[:3], x.float().mean(0) / 2, zeros[3]]),
        "published step": (by_hand.published_step, [x, w, bv, bh]),
        "sweep": (by_hand.sweep, [x, w.to(x.dtype), bv, bh]),
    }
    function, arguments = ways.get(work, (by_hand.pcd_update, [x, w, bv, bh, h]))
    step, sweep = (
        torch.compile(f, fullgraph=True, dynamic=False) if compile_it else f for f in (function, by_hand.sweep)
    )

    def run() -> None:
        for _ in range(steps):
            if work == "PCD-100":
                operand = w.to(x.dtype).T
                for _ in range(99):
                    sweep(h, operand, bh, bv)
            step(*arguments)

    def result() -> Any:
        return x[:, :visible] if work == "sweep" else (w[:visible, :hidden], bv[:visible], bh[:hidden])

    return Entry(as_graph(run, arguments, x.device) if compile_it else run, arguments, result)


def compiled(work: str, x: Tensor, model: Parameters, steps: int) -> Entry:
    """On a GPU: in 16 bits, padded, and replayed as a CUDA graph."""
    return _by_hand(work, x, model, steps, compile_it=True)


def eager(work: str, x: Tensor, model: Parameters, steps: int) -> Entry:
    return _by_hand(work, x, model, steps, compile_it=False)


def products(work: str, x: Tensor, model: Parameters, steps: int) -> Entry:
    """The step's matrix products and nothing else: the floor for large shapes. Its result is the first product."""
    dtype, more = (fast_type(x.device), [-n % 16 for n in model.weight.shape]) if x.is_cuda else (x.dtype, [0, 0])
    v, w = pad(x, (0, more[0])).to(dtype), pad(model.weight, (0, more[1], 0, more[0])).to(dtype)
    h, sweeps = v @ w, PCD_SWEEPS.get(work, 1)
    ups, downs, outers = (1, 1, 0) if work == "sweep" else (1 + sweeps, sweeps, 2) if work in PCD_SWEEPS else (3, 2, 2)
    pairs = (
        [(v, w, torch.empty_like(h))] * ups
        + [(h, w.T, torch.empty_like(v))] * downs
        + [(v.T, h, torch.empty_like(w))] * outers
    )

    def run() -> None:
        for left, right, out in pairs * steps:
            torch.mm(left, right, out=out)

    return Entry(as_graph(run, [], x.device), [], lambda: pairs[0][2][:, : model.weight.shape[1]])


@dataclass
class BaselineEntrant:
    """A baseline in a trial, at a job's size. The benchmarks check its values; here they need only be finite."""

    set_up: Callable[[str, Tensor, Parameters, int], Entry]
    work: str
    job: Job

    @property
    def name(self) -> str:
        return self.set_up.__name__

    def _entry(self, steps: int) -> Entry:
        job = self.job
        rows = binary_rows(max(job.rows, job.chains), job.visible, job.device)
        return self.set_up(self.work, rows, starting_model(job.visible, job.hidden, job.device), steps)

    @cached_property
    def _one_step(self) -> Entry:
        return self._entry(1)

    def build(self) -> None:
        self._one_step.run()

    def check(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self._one_step.state):
            raise Mismatch("its state is not finite")

    def time(self) -> Timing:
        return time_steps(lambda steps: (self._one_step if steps == 1 else self._entry(steps)).run, self.job.device)
