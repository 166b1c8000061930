"""The suite's options, its timer and its results file."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import record
from benchmarks.problems import Shape
from fastrbm.runtime.devices import resolve_device

# Processes that benchmarks start use this checkout too, and JAX must leave the GPU's memory to the others.
_ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join([str(_ROOT), str(_ROOT / "kernels"), os.getenv("PYTHONPATH", "")]).strip(
    os.pathsep
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_ROWS: list[dict[str, Any]] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="fewer shapes and rounds")
    parser.addoption("--shape", action="append", type=Shape.parse, help="ROWSxVISIBLExHIDDEN; may be repeated")
    parser.addoption("--device", default="auto")
    parser.addoption("--data", type=Path, help="the folder of real data described in docs/likelihood.md")
    parser.addoption("--release", type=Path, help="=FOLDER: a checkout of 0.1.0, to time beside this one")
    parser.addoption("--results", type=Path, help="default: benchmarks/results/speed-DEVICE.json, for a whole run")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("filterwarnings", "ignore::fastrbm.TrainingWarning")


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return resolve_device(pytestconfig.getoption("device"))


@pytest.fixture(scope="session")
def quick(pytestconfig: pytest.Config) -> bool:
    return pytestconfig.getoption("quick")


@pytest.fixture
def note() -> Callable[..., None]:
    """Records a figure that is not a time of repeated calls."""
    return lambda work, size, contestant, **figures: _ROWS.append(
        {"work": work, "size": str(size), "contestant": contestant, **figures}
    )


@pytest.fixture
def timer(benchmark: Any, device: torch.device, quick: bool, note: Callable[..., None]) -> Callable[..., None]:
    """Times a call that has already been checked. `per` divides the time, to give that of one step."""

    def measure(
        work: str,
        size: object,
        contestant: str,
        call: Callable[[], Any],
        setup: Any = None,
        per: int = 1,
        rounds: int = 7,
    ) -> None:
        def finished(function: Callable[[], Any] | None) -> None:
            if function is not None:
                function()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        benchmark.group = f"{work} {size}" + (f", {per} steps" if per > 1 else "")
        benchmark.pedantic(
            lambda: finished(call), setup=lambda: finished(setup), rounds=min(rounds, 3) if quick else rounds
        )
        stats = benchmark.stats.stats
        note(
            work,
            size,
            contestant,
            **{name: float(f"{getattr(stats, name) / per:.4g}") for name in ("median", "q1", "q3")},
        )

    return measure


def pytest_sessionfinish(session: pytest.Session) -> None:
    option, path = session.config.getoption, session.config.getoption("results")
    if not _ROWS:
        return
    machine = record.stamp(option("device"))
    if session.testsfailed:  # every row that is there was checked before it was timed
        machine["left out"] = f"{session.testsfailed} benchmarks that failed"
    if path is None:
        name = re.sub(r"\W+", "-", machine["device"].split("(")[1].split(",")[0].lower())
        partial = option("quick") or option("shape") or option("keyword")
        name = "cpu" if machine["device"].startswith("cpu") else name
        path = Path("speed-partial.json") if partial else record.RESULTS / f"speed-{name}.json"
    record.write(path, machine, _ROWS)
    print(f"\nResults are in {path}")
