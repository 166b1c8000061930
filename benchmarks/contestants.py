"""Each contestant's way to do a number of steps of one kind of work, from the same start."""

from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import pytest
import torch
from packaging.version import Version
from torch import Tensor

from benchmarks.studies.peers import rbms_update
from fastrbm import BernoulliRBM, interop, ops
from fastrbm_kernels.baseline import by_hand, entries
from fastrbm_kernels.baseline.entries import PCD_SWEEPS, Entry, eager, products


def fastrbm(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    order, ones = torch.arange(len(x), device=x.device).repeat(steps), model.weight.new_ones(steps)
    if work == "sweep":
        visible, rng = x.bool(), ops.random_state(0, x.device)
        hidden = visible.new_empty(len(x), len(model.hidden_bias))
        return Entry(lambda: ops.gibbs_sweeps(visible, hidden, model, rng, steps), [visible], lambda: visible)
    if work in PCD_SWEEPS:
        chains, rule = ops.weighted_state(model, x.mean(0).to(ones), len(x)), ops.UpdateRule(PCD_SWEEPS[work])
        rates = by_hand.RATE * ones
        return Entry(lambda: ops.weighted_updates(x, order, rates, ones, chains, rule), list(chains), lambda: model)
    stable = work == "ReLU step"
    state, step = (
        ops.adaptive_state(model, x.mean(0).to(ones) / 2 * stable),
        ops.Rule("stable" if stable else "published"),
    )
    return Entry(lambda: ops.adaptive_steps(x, order, ones, state, step), list(state), lambda: model)


def compiled(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    torch.compiler.reset()  # it allows a function only a few shapes
    return entries.compiled(work, x, model, steps)


def _estimator(model: ops.Parameters) -> BernoulliRBM:
    return BernoulliRBM.from_parameters(*model, device=str(model.weight.device))


def require_rbms() -> None:
    """Earlier versions have other interfaces."""
    pytest.importorskip("rbms")
    if Version(version("rbms")) < Version("0.6"):
        pytest.skip("needs rbms 0.6 or later")


def rbms(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    require_rbms()
    theirs = interop.to_rbms(_estimator(model))
    optimiser, latest = torch.optim.SGD(theirs.parameters(), by_hand.RATE, maximize=True), {}

    def run() -> None:
        chains = theirs.init_chains(len(x), start_v=x)
        for _ in range(0 if work == "sweep" else steps):
            chains = rbms_update(theirs, x, chains, PCD_SWEEPS[work], optimiser)
        latest.update(theirs.sample_state(chains=chains, n_steps=steps) if work == "sweep" else chains)

    parameters = [theirs.weight_matrix, theirs.vbias, theirs.hbias]
    return Entry(run, parameters, lambda: latest["visible"] if work == "sweep" else parameters)


def learnergy(work: str, x: Tensor, model: ops.Parameters, steps: int) -> Entry:
    """It has no persistent chains, so its updates are CD's, through its own `fit`."""
    pytest.importorskip("learnergy")
    theirs = interop.to_learnergy(_estimator(model), steps=PCD_SWEEPS.get(work, steps), learning_rate=by_hand.RATE)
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


def entrants(work: str) -> dict[str, Callable[..., Entry]]:
    found = {"fastrbm": fastrbm, "compiled": compiled, "eager": eager, "products": products}
    if "step" not in work:
        found |= {"rbms": rbms, "learnergy": learnergy}
    if work in ("sweep", "PCD-1"):
        found["scikit-learn"] = sklearn
    return found
