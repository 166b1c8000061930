"""What the CUDA route offers, and how it launches."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from cuda_emulator import CARDS
from cuda_emulator.places import ROUTE, place_within, prepared
from route_support import CPU, Place

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.state import Rule, UpdateRule
from fastrbm_kernels.trial import checks
from fastrbm_kernels.trial.problems import Maker

H100, T4 = Place(ROUTE, CPU, CARDS[90]), Place(ROUTE, CPU, Card(75, 40, 65536))


@pytest.mark.parametrize(
    ("place", "options", "reason"),
    [
        (H100, {"kind": "steps", "weight_type": torch.float64}, "float64"),
        (H100, {"kind": "updates", "dtype": torch.float64}, "float64"),
        (H100, {"kind": "steps", "rows": 1, "distributed": True}, "ranks"),
        (H100, {"kind": "passes"}, "passes"),
        (H100, {"kind": "steps", "target_type": torch.float32}, "supervised"),
        (H100, {"kind": "sweeps", "tempered": True}, "tempered"),
        (H100, {"kind": "sweeps", "clamped": True}, "clamped"),
        (H100, {"kind": "steps", "rows": 1025}, "1,024 rows"),
        (H100, {"kind": "updates", "chains": 20_000}, "16,384"),
        (H100, {"kind": "steps", "highest": True}, "16-bit"),
        (H100, {"kind": "steps", "rows": 1, "visible": 784, "hidden": 1000, "highest": True}, "16-bit"),
        (H100, {"kind": "updates", "visible": 4096, "hidden": 4096}, "does not fit"),
        (T4, {"kind": "sweeps"}, "sm_80"),
    ],
)
def test_a_refusal_says_why(place: Place, options: dict, reason: str) -> None:
    assert reason in ROUTE.refuses(place.job(**options))


def test_chains_that_may_hold_probabilities_are_not_trained() -> None:
    assert "bool" in ROUTE.refuses(H100.job("updates")._replace(hidden_type=torch.float32))


@pytest.mark.parametrize(
    ("place", "options", "variants"),
    [
        (H100, {"kind": "steps", "rows": 1, "highest": True}, ("sequential",)),
        (T4, {"kind": "steps", "rows": 1, "hidden": 32}, ("sequential",)),
        (Place(ROUTE, CPU, CARDS[80]), {"kind": "steps", "rows": 1}, ("rows16",)),
        (H100, {"kind": "steps", "rows": 128}, ("rows16", "rows32")),
        (H100, {"kind": "updates", "rows": 128, "rule": UpdateRule(5)}, ("rows16", "rows32")),
        (H100, {"kind": "updates", "rows": 2000, "rule": UpdateRule(100)}, ("resident", "rows32", "rows16")),
        (H100, {"kind": "sweeps"}, ("resident",)),
    ],
)
def test_the_variants_on_offer(place: Place, options: dict, variants: tuple[str, ...]) -> None:
    job = place.job(**{"visible": 784, "hidden": 500, **options})
    assert ROUTE.refuses(job) is None and ROUTE.variants(job) == variants


def test_without_cupy_it_is_unavailable(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "CuPy" in ROUTE.unavailable(CARDS[90]) and "GPU" in ROUTE.unavailable(None)


def test_preparing_needs_neither_cupy_nor_triton() -> None:
    code = """
import sys
sys.modules["cupy"] = sys.modules["triton"] = None
import torch
from fastrbm_kernels import job, state
from fastrbm_kernels.routes.cuda import CudaRoute
steps = job.steps_job(torch.empty(784, 256), torch.uint8, 128, state.Rule(), False)
print(CudaRoute().prepare(steps._replace(card=job.Card(90, 132, 232448)), "rows16").kernel.source)
"""
    assert "KERNEL steps(" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def test_new_numbers_need_no_new_build() -> None:
    def kernel(kind: str, rows: int, rule: Rule | UpdateRule) -> loader.Kernel:
        return ROUTE.prepare(H100.job(kind, rows=rows, rule=rule), "rows16").kernel

    assert kernel("steps", 128, Rule()) == kernel("steps", 100, Rule("constant", 1.0, 0.3, True, constant_step=0.1))
    assert kernel("updates", 128, UpdateRule()) == kernel("updates", 100, UpdateRule(25, 0.1, 0.1, False, True))


@pytest.mark.parametrize(
    ("kind", "job_rows", "rows", "chains"),
    [("steps", 1, 2, 0), ("steps", 16, 17, 0), ("updates", 16, 17, 16), ("updates", 16, 16, 17)],
)
def test_a_call_larger_than_its_job_is_not_launched(kind: str, job_rows: int, rows: int, chains: int) -> None:
    job = H100.job(kind, rows=job_rows)
    with pytest.raises(ValueError, match="prepared for"):
        ROUTE.prepare(job, ROUTE.variants(job)[0])(*Maker(job).call(1, rows, chains))


def test_a_launch_goes_to_the_current_stream_of_its_device(monkeypatch: pytest.MonkeyPatch) -> None:
    cupy, current, launched_on = MagicMock(), [0], []

    @contextmanager
    def device(index: int):
        current.append(index)
        yield
        current.pop()

    function = cupy.RawKernel.return_value.kernel
    function.side_effect = lambda *_, **options: launched_on.append((current[-1], options["stream"]))
    cupy.cuda.Stream.from_external = lambda stream: stream
    streams = iter(["first", "second", "third"])
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: f"{next(streams)} of {index}")
    kernel = loader.Kernel("resident", 32, (("MADE_UP", 1),), cooperative=True)
    for index in (1, 1, 2):
        loader.submit(kernel, blocks=3, shared_bytes=64, arguments=(), device=index)

    assert launched_on == [(1, "first of 1"), (1, "second of 1"), (2, "third of 2")] and current == [0]
    assert function.call_args.kwargs["enable_cooperative_groups"]
    # One build for each device, and none that would link the device runtime.
    assert [call.kwargs for call in cupy.RawKernel.call_args_list] == [{}, {}]


class _KernelThatLosesMessages(loader.Kernel):
    @property
    def source(self) -> str:
        return super().source.replace("publish(&word, u64(tag) << 32 | contents);", "")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a trap would end this process's CUDA context")
@pytest.mark.parametrize(("kind", "lost"), [("sweeps", "block"), ("updates", "block"), ("updates", "messages")])
def test_a_wait_that_cannot_end_traps(request: pytest.FixtureRequest, kind: str, lost: str) -> None:
    job = place_within(request, multiprocessors=4).job(kind, 32, 32, rows=64)
    operation = prepared(job, ROUTE.variants(job)[0])
    operation.kernel = replace(operation.kernel, most_polls=100)
    if lost == "block":
        operation.blocks -= 1
    else:
        kernel = operation.kernel
        operation.kernel = _KernelThatLosesMessages(kernel.name, kernel.threads, kernel.constants, most_polls=100)
    with pytest.raises(RuntimeError, match="trap"):
        operation(*Maker(job).call(1, rows=64, chains=64))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "rows"), [("steps", 1), ("steps", 128), ("sweeps", 2000), ("updates", 128)])
def test_a_replayed_graph_repeats_direct_calls(request: pytest.FixtureRequest, kind: str, rows: int) -> None:
    place = place_within(request)
    job = place.job(kind, 784, 256, rows=rows)
    operation = prepared(job, place.variants(job)[0])
    direct = Maker(job).call(5, *checks.checked_sizes(job))
    replayed = checks.copied(direct)
    for _ in range(2):
        operation(*direct)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture is on a side stream, so this also shows that the current one is used
        operation(*replayed)
    for _ in range(2):
        graph.replay()
    for (name, first), (_, second) in zip(*map(checks.named_tensors, (direct, replayed)), strict=True):
        assert torch.equal(first, second), name
