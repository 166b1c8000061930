"""What NVRTC makes of the CUDA kernels, with no GPU. Run with -s to see registers and shared memory."""

import re
from typing import Any

import pytest
import torch
from cuda_emulator import CARDS
from cuda_emulator.places import ROUTE
from route_support import CPU, Place

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda.loader import Kernel
from fastrbm_kernels.state import Rule

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


def compiler_report(kernel: Kernel, capability: int) -> str:
    options = (*kernel.options, *_CUPY_OPTIONS, f"-arch=sm_{capability}", "--ptxas-options=-v")
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options += ("--no-cache",)  # a cached build has no report
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), f"{kernel.name}.cu".encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    report = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, report)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, report.decode()
    return report.decode()


def check_resources(card: Card, kind: str, visible: int, hidden: int, rows: int, **options: Any) -> None:
    job = Place(ROUTE, CPU, card).job(kind, visible, hidden, rows, **options)
    assert ROUTE.refuses(job) is None
    for variant in ROUTE.variants(job):
        operation = ROUTE.prepare(job, variant)
        print(f"\n{job.description}, {variant}, sm_{card.capability}, {operation.blocks} blocks", end=": ")
        check_kernel(operation.kernel, operation.shared_bytes, card)


def check_kernel(kernel: Kernel, shared_bytes: int, card: Card) -> None:
    report = compiler_report(kernel, card.capability)
    (registers,) = map(int, re.findall(r"Used (\d+) registers", report))
    print(f"{registers} registers, {shared_bytes} bytes shared")
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert "warning" not in report
    assert registers * kernel.threads <= 65536
    # The loader allows all of the card's shared memory as dynamic, so there must be no static part.
    assert not re.search(r" [1-9]\d* bytes smem", report) and shared_bytes <= card.shared_memory


# A common model, then the widest tiles, the tallest, and a lone block.
@pytest.mark.parametrize(
    ("capability", "visible", "hidden", "dtype", "rule"),
    [
        (90, 784, 500, torch.float32, "stable"),
        (90, 784, 500, torch.uint8, "published"),
        (90, 500, 784, torch.bfloat16, "stable"),
        (90, 805, 100, torch.float16, "stable"),
        (90, 256, 1792, torch.float32, "stable"),
        (90, 3072, 96, torch.uint8, "stable"),
        (90, 1, 1, torch.float32, "published"),
        (100, 784, 500, torch.float32, "stable"),
        (120, 784, 256, torch.float32, "stable"),
        (80, 784, 32, torch.float32, "stable"),
        (89, 37, 19, torch.float16, "published"),
    ],
)
def test_sequential_fits(capability: int, visible: int, hidden: int, dtype: torch.dtype, rule: str) -> None:
    check_resources(CARDS[capability], "steps", visible, hidden, rows=1, dtype=dtype, rule=Rule(rule))


# A common model on every card, then the largest layers for each block size.
@pytest.mark.parametrize(
    ("capability", "visible", "hidden"),
    [*((capability, 784, 500) for capability in CARDS), (90, 1024, 1024), (90, 2560, 1000), (90, 1, 1)],
)
def test_resident_fits(capability: int, visible: int, hidden: int) -> None:
    check_resources(CARDS[capability], "sweeps", visible, hidden, rows=65536)


TRAINING = {
    "stable": {"kind": "steps"},
    "published": {"kind": "steps", "rule": Rule("published")},
    "updates": {"kind": "updates"},
}


@pytest.mark.parametrize("training", TRAINING)
@pytest.mark.parametrize(("hidden", "dtype"), [(256, torch.uint8), (500, torch.float32)])
@pytest.mark.parametrize("capability", CARDS)
def test_the_usual_training_fits(capability: int, hidden: int, dtype: torch.dtype, training: str) -> None:
    check_resources(CARDS[capability], visible=784, hidden=hidden, rows=128, dtype=dtype, **TRAINING[training])


# The tallest and the widest parts of W that a warp may own, then the smallest model.
@pytest.mark.parametrize("training", TRAINING)
@pytest.mark.parametrize(
    ("card", "visible", "hidden", "rows"),
    [(Card(89, 24, 101376), 784, 256, 128), (CARDS[90], 1024, 1024, 1024), (CARDS[90], 1, 1, 2)],
)
def test_extreme_tilings_fit(card: Card, visible: int, hidden: int, rows: int, training: str) -> None:
    check_resources(card, visible=visible, hidden=hidden, rows=rows, dtype=torch.float16, **TRAINING[training])
