"""A program's own precision settings neither reach fastrbm's sums nor are changed by it."""

import pytest
import torch

from fastrbm_kernels.precision import full_precision

CUDA, ONEDNN = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
SETTINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(CUDA, "allow_tf32", True),
    "fp32_precision": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "oneDNN in bf16": lambda: setattr(ONEDNN, "fp32_precision", "bf16"),
    "fp16 sums": lambda: setattr(CUDA, "allow_fp16_accumulation", True),
}


def switches():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "the two interfaces disagree"

    older = [read(torch.get_float32_matmul_precision), read(lambda: CUDA.allow_tf32)]
    return [*older, CUDA.allow_fp16_accumulation, CUDA.fp32_precision, ONEDNN.fp32_precision]


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    CUDA.fp32_precision = ONEDNN.fp32_precision = "none"
    CUDA.allow_fp16_accumulation = False


@pytest.mark.parametrize("name", SETTINGS)
def test_both_interfaces_say_fp32_inside_and_what_they_said_after(name):
    SETTINGS[name]()
    before = switches()
    with pytest.raises(KeyError), full_precision():
        inside = switches()
        raise KeyError
    assert inside[:3] == ["highest", False, False] and set(inside[3:]) <= {"ieee", "none"}
    assert switches() == before != inside


def test_autocast_is_off_inside():
    matrix = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with full_precision():
            assert (matrix @ matrix).dtype == torch.float32
        assert (matrix @ matrix).dtype == torch.bfloat16
