"""What NVRTC makes of the CUDA kernels, with no GPU. Run with -s to see registers and shared memory."""

import re

import pytest
import torch
from cuda_emulator import CARDS

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda.layouts import plan_resident, plan_sequential
from fastrbm_kernels.routes.cuda.loader import Kernel
from fastrbm_kernels.routes.cuda.resident import resident_kernel
from fastrbm_kernels.routes.cuda.sequential import sequential_kernel
from fastrbm_kernels.state import Rule

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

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


def check_resources(kernel: Kernel, shape: str, shared_bytes: int, card: Card) -> None:
    report = compiler_report(kernel, card.capability)
    (registers,) = map(int, re.findall(r"Used (\d+) registers", report))
    print(f"\n{kernel.name} {shape} sm_{card.capability}: {registers} registers, {shared_bytes} bytes shared")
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
    layout = plan_sequential(visible, hidden, CARDS[capability])
    assert layout is not None
    kernel = sequential_kernel(visible, hidden, dtype, Rule(rule), layout)
    check_resources(kernel, f"{visible}x{hidden} {rule}", layout.shared_bytes, CARDS[capability])


# A common model on every card, then the largest layers for each block size.
@pytest.mark.parametrize(
    ("capability", "visible", "hidden", "dtype"),
    [
        *((capability, 784, 500, torch.float16) for capability in CARDS),
        (90, 500, 784, torch.float32),
        (90, 1024, 1024, torch.uint8),
        (90, 2560, 1000, torch.bfloat16),
        (90, 1, 1, torch.float32),
    ],
)
def test_resident_fits(capability: int, visible: int, hidden: int, dtype: torch.dtype) -> None:
    layout = plan_resident(65536, visible, hidden, CARDS[capability])
    assert layout is not None
    kernel = resident_kernel(torch.empty(0, visible, dtype=dtype), torch.empty(0, hidden, dtype=dtype), layout)
    check_resources(kernel, f"{visible}x{hidden}", layout.shared_bytes, CARDS[capability])
