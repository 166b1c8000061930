"""Each contestant's way to do a number of steps of one kind of work, from the same start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks import by_hand
from fastrbm import BernoulliRBM, interop, ops
from fastrbm_kernels.routes.triton.plan import padded

SWEEPS = {"PCD-1": 1, "PCD-100": 100}


class Entry(NamedTuple):
    """`run` changes the tensors in `state`. `result` gives the chains for a sweep, and else the parameters."""

    run: Callable[[], Any]
    state: list[Tensor]
    result: Callable[[], Any]


def fastrbm(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    order, ones = torch.arange(len(x), device=x.device).repeat(steps), model.weight.new_ones(steps)
    if work == "sweep":
        visible, rng = x.bool(), ops.random_state(0, x.device)
        hidden = visible.new_empty(len(x), len(model.hidden_bias))
        return Entry(lambda: ops.gibbs_sweeps(visible, hidden, model, rng, steps), [visible], lambda: visible)
    if work in SWEEPS:
        chains, rule = ops.weighted_state(model, x.mean(0).to(ones), len(x)), ops.UpdateRule(SWEEPS[work])
        rates = by_hand.RATE * ones
        return Entry(lambda: ops.weighted_updates(x, order, rates, ones, chains, rule), list(chains), lambda: model)
    stable = work == "ReLU step"
    state, step = (
        ops.adaptive_state(model, x.mean(0).to(ones) / 2 * stable),
        ops.Rule("stable" if stable else "published"),
    )
    return Entry(lambda: ops.adaptive_steps(x, order, ones, state, step), list(state), lambda: model)


def _as_graph(run: Callable[[], Any], state: list[Tensor], device: torch.device) -> Callable[[], Any]:
    if device.type != "cuda":
        return run
    start, side, graph = [tensor.clone() for tensor in state], torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        run()
    for tensor, before in zip(state, start, strict=True):
        tensor.copy_(before)
    return graph.replay


def _by_hand(work: str, x: Tensor, model: ops.Parameters, steps: int, compile_it: bool) -> Entry:
    (visible, hidden), fast = model.weight.shape, compile_it and x.is_cuda
    more_visible, more_hidden = (padded(visible) - visible, padded(hidden) - hidden) if fast else (0, 0)
    off = 0.0 if "step" in work else -30.0  # the bias that keeps a padding unit at 0
    w = pad(model.weight, (0, more_hidden, 0, more_visible))
    bv, bh = pad(model.visible_bias, (0, more_visible), value=off), pad(model.hidden_bias, (0, more_hidden), value=off)
    x = pad(x, (0, more_visible)).to(torch.bfloat16 if fast and len(x) > 1 else torch.float32)
    h, zeros = x.new_zeros(len(x), len(bh)), [torch.zeros_like(tensor) for tensor in (w, bv, bh, bh)]
    function, arguments = {
        "ReLU step": (by_hand.stable_step, [x, w, bv, bh, *zeros[:3], x.float().mean(0) / 2, zeros[3]]),
        "published step": (by_hand.published_step, [x, w, bv, bh]),
        "sweep": (by_hand.sweep, [x, w.to(x.dtype), bv, bh]),
    }.get(work, (by_hand.pcd_update, [x, w, bv, bh, h]))
    torch._dynamo.reset()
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

    return Entry(_as_graph(run, arguments, x.device) if compile_it else run, arguments, result)


def compiled(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    """On a GPU: bf16, padded, and replayed as a CUDA graph."""
    return _by_hand(work, x, model, steps, compile_it=True)


def eager(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    return _by_hand(work, x, model, steps, compile_it=False)


def products(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    """The step's matrix products and nothing else: the floor for large shapes. Its result is the first product."""
    dtype, more = (torch.bfloat16, [padded(n) - n for n in model.weight.shape]) if x.is_cuda else (x.dtype, [0, 0])
    v, w = pad(x, (0, more[0])).to(dtype), pad(model.weight, (0, more[1], 0, more[0])).to(dtype)
    h, sweeps = v @ w, SWEEPS.get(work, 1)
    ups, downs, outers = (1, 1, 0) if work == "sweep" else (1 + sweeps, sweeps, 2) if work in SWEEPS else (3, 2, 2)
    pairs = (
        [(v, w, torch.empty_like(h))] * ups
        + [(h, w.T, torch.empty_like(v))] * downs
        + [(v.T, h, torch.empty_like(w))] * outers
    )

    def run() -> None:
        for left, right, out in pairs * steps:
            torch.mm(left, right, out=out)

    return Entry(_as_graph(run, [], x.device), [], lambda: pairs[0][2][:, : model.weight.shape[1]])


def _estimator(model: ops.Parameters) -> BernoulliRBM:
    return BernoulliRBM.from_parameters(*model, device=str(model.weight.device))


def rbms_update(
    theirs: Any, batch: Tensor, chains: dict[str, Tensor], sweeps: int, optimiser: Any
) -> dict[str, Tensor]:
    """What the rbms trainer does for one batch."""
    optimiser.zero_grad(set_to_none=False)
    data = theirs.init_chains(len(batch), start_v=batch)
    chains = theirs.sample_state(chains=chains, n_steps=sweeps)
    theirs.compute_gradient(data=data, chains=chains, centered=True)
    optimiser.step()
    return chains


def rbms(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    pytest.importorskip("rbms")
    theirs = interop.to_rbms(_estimator(model))
    optimiser, latest = torch.optim.SGD(theirs.parameters(), by_hand.RATE, maximize=True), {}

    def run() -> None:
        chains = theirs.init_chains(len(x), start_v=x)
        for _ in range(0 if work == "sweep" else steps):
            chains = rbms_update(theirs, x, chains, SWEEPS[work], optimiser)
        latest.update(theirs.sample_state(chains=chains, n_steps=steps) if work == "sweep" else chains)

    parameters = [theirs.weight_matrix, theirs.vbias, theirs.hbias]
    return Entry(run, parameters, lambda: latest["visible"] if work == "sweep" else parameters)


def learnergy(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    """It has no persistent chains, so its updates are CD's, through its own `fit`."""
    pytest.importorskip("learnergy")
    theirs = interop.to_learnergy(_estimator(model), steps=SWEEPS.get(work, steps), learning_rate=by_hand.RATE)
    rows, latest = torch.utils.data.TensorDataset(x.cpu().repeat(steps, 1), torch.zeros(len(x) * steps)), []

    def run() -> None:
        with torch.set_grad_enabled(work != "sweep"):
            latest[:] = [theirs.gibbs_sampling(x)[-1] if work == "sweep" else theirs.fit(rows, len(x), epochs=1)]

    parameters = [theirs.W.data, theirs.a.data, theirs.b.data]
    return Entry(run, parameters, lambda: latest[0] if work == "sweep" else parameters)


def sklearn(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    """In float32, its faster type, and always on the CPU."""
    theirs, rows = interop.to_sklearn(_estimator(model), batch_size=len(x), learning_rate=by_hand.RATE), x.cpu().numpy()
    for name in ("components_", "intercept_visible_", "intercept_hidden_", "h_samples_"):
        setattr(theirs, name, np.asarray(getattr(theirs, name), np.float32, order="F"))
    random, latest = np.random.RandomState(0), [rows]

    def run() -> None:
        latest[0] = rows
        for _ in range(steps):
            if work == "sweep":
                latest[0] = theirs.gibbs(latest[0].astype(np.float32))
            else:
                theirs._fit(rows, random)  # the body of its loop, without the checks that partial_fit repeats

    parameters = [
        torch.from_numpy(a) for a in (theirs.components_.T, theirs.intercept_visible_, theirs.intercept_hidden_)
    ]
    return Entry(run, parameters, lambda: torch.from_numpy(latest[0]) if work == "sweep" else parameters)


def entrants(work: str, device: torch.device) -> dict[str, Callable[..., Entry]]:
    found = {"fastrbm": fastrbm, "compiled": compiled, "eager": eager, "products": products}
    if device.type == "cuda":
        found["fastrbm, CUDA route"] = fastrbm
    if "step" not in work:
        found |= {"rbms": rbms, "learnergy": learnergy}
    if work in ("sweep", "PCD-1"):
        found["scikit-learn"] = sklearn
    return found
