"""Bare steps, sweeps and updates, side by side. Each result is checked against float64 before it is timed."""

from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks import contestants
from benchmarks.problems import QUICK_SHAPES, SHAPES, Shape
from fastrbm import ops
from fastrbm.runtime.devices import resolve_device
from fastrbm_kernels.baseline import by_hand
from fastrbm_kernels.baseline.entries import WORKS, binary_rows, starting_model

# Shares of the step's length. bf16 operands alone cost 0.2–0.6%, and up to 2.1% where the published rule meets a kink.
TOLERANCE_IN_16_BITS = dict.fromkeys(WORKS, 0.02) | {"published step": 0.05}
TOLERANCE_IN_FP32 = 0.001


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.getoption
    device = resolve_device(option("device"))
    works = QUICK_SHAPES if option("quick") else SHAPES[device.type]
    cases = [
        pytest.param(work, shape, name, id=f"{work}-{'x'.join(map(str, shape))}-{name}")
        for work, shapes in works.items()
        for shape in option("shape") or shapes
        for name in contestants.entrants(work)
        if name != "scikit-learn" or shape.rows * shape.visible * shape.hidden < 10**10  # it would take minutes
    ]
    metafunc.parametrize(("work", "shape", "name"), cases)


def _run(work: str, name: str, x: Tensor, model: ops.Parameters, steps: int) -> Any:
    entry = contestants.entrants(work)[name](work, x, ops.Parameters(*(p.clone() for p in model)), steps)
    entry.run()
    result = entry.result()
    return result.to(x.device).double() if isinstance(result, Tensor) else [p.to(x.device).double() for p in result]


def _pcd_move(x: Tensor, model: ops.Parameters, centred: bool) -> list[Tensor]:
    """One update's change of the parameters, where the visible biases alone decide the chains."""
    chain = (model.visible_bias > 0).double()
    of_data, of_chain = model.hidden_sums(x).sigmoid(), model.hidden_sums(chain[None]).sigmoid()[0]
    visible_offset, hidden_offset = centred * x.mean(0), centred * of_data.mean(0)
    weight = (x - visible_offset).T @ (of_data - hidden_offset) / len(x)
    weight -= (chain - visible_offset).outer(of_chain - hidden_offset)
    visible = x.mean(0) - chain - weight @ hidden_offset
    hidden = of_data.mean(0) - of_chain - visible_offset @ weight
    return [by_hand.RATE * gradient for gradient in (weight, visible, hidden)]


def check(work: str, name: str, x: Tensor, model: ops.Parameters) -> None:
    ramp = torch.linspace(-2, 2, x.shape[1], device=x.device)
    if work == "sweep":  # biases that a wrong sampler would miss
        model = model._replace(visible_bias=ramp)
    elif "PCD" in work:  # biases that leave nothing to chance, so that every library's update is known
        model = model._replace(visible_bias=torch.where(ramp > 0, 20.0, -20.0))
    exact, got = ops.Parameters(*(p.double() for p in model)), _run(work, name, x, model, 1)
    tolerance = TOLERANCE_IN_16_BITS[work] if x.is_cuda or name == "fastrbm" else TOLERANCE_IN_FP32

    if name == "products":
        assert (got - x.double() @ exact.weight).norm() < tolerance * got.norm()
    elif work == "sweep":
        expected = _run(work, "fastrbm", x, exact, 1)
        assert (got.mean(0) - expected.mean(0)).square().mean() < 0.7 / len(x) + 1e-4  # twice the sampling variance
    elif "step" in work:
        expected = _run(work, "fastrbm", x, exact, 1)[0]
        assert (got[0] - expected).norm() < tolerance * (expected - exact.weight).norm()
    else:
        moves = _pcd_move(x.double(), exact, centred=name in ("fastrbm", "rbms"))
        for after, before, move in zip(got, exact, moves, strict=True):
            rounding = torch.finfo(torch.float32).eps * before.norm()
            assert (after - before - move).norm() < tolerance * move.norm() + rounding


def bench_step(work: str, shape: Shape, name: str, device: torch.device, timer: Any) -> None:
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")  # TF32 for the libraries
    x, model = binary_rows(shape.rows, shape.visible, device), starting_model(shape.visible, shape.hidden, device)
    check(work, name, x, model)

    on_gpu = device.type == "cuda" and name != "scikit-learn"
    cost = (shape.rows + 32) * shape.visible * shape.hidden * {"sweep": 2, "PCD-100": 200}.get(work, 6)
    steps = min(max((2 * 10**12 if on_gpu else 4 * 10**9) // cost, 1), 200)
    entry = contestants.entrants(work)[name](work, x, model, steps)
    start = [tensor.clone() for tensor in entry.state]
    entry.run()
    entry.run()  # a second call may capture a graph

    def reset() -> None:
        for tensor, before in zip(entry.state, start, strict=True):
            tensor.copy_(before)

    timer(work, shape, name, entry.run, reset, per=steps, rounds=7 if on_gpu else 5)
