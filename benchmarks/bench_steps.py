"""Bare steps, sweeps and updates, side by side. Each result is checked against float64 before it is timed."""

from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks import contestants
from benchmarks.problems import QUICK_SHAPES, SHAPES, Shape
from fastrbm import ops
from fastrbm.devices import resolve_device
from fastrbm_kernels.baseline import by_hand
from fastrbm_kernels.baseline.entries import binary_rows, starting_model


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


def check(work: str, name: str, x: Tensor, model: ops.Parameters) -> None:
    if work == "sweep":  # biases that a wrong sampler would miss
        model = model._replace(visible_bias=torch.linspace(-2, 2, x.shape[1], device=x.device))
    exact = ops.Parameters(*(p.double() for p in model))
    got, expected = _run(work, name, x, model, 1), "PCD" in work or _run(work, "fastrbm", x, exact, 1)
    if name == "products":
        assert (got - x.double() @ exact.weight).norm() < 0.02 * got.norm()
    elif work == "sweep":
        assert (got.mean(0) - expected.mean(0)).square().mean() < 0.7 / len(x) + 1e-4  # twice the sampling variance
    elif "step" in work:
        assert (got[0] - expected[0]).norm() < (0.15 if x.is_cuda else 1e-3) * (expected[0] - exact.weight).norm()
    else:
        # Chains and centring differ, but from this start all must move each visible unit's mean field towards the data.
        centre = (x.double() @ exact.weight).sigmoid().mean(0)
        gain = 1 if name.startswith(("fastrbm", "rbms")) else 1 + centre @ centre
        wanted = by_hand.RATE * gain * (x.double().mean(0) - 0.5)
        moved = got[1] - exact.visible_bias + (got[0] - exact.weight) @ centre
        assert float(moved @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.4)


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
