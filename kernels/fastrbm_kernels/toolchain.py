"""The compilers and the driver that GPU routes depend on, found without importing any of them."""

import ctypes
import os
import shutil
import sysconfig
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch


def triton_missing() -> str | None:
    """What Triton lacks here, if anything. It builds a C extension before its first launch."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler"
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return "Triton needs Python's C headers"
    return None


def _installed(*names: str) -> str:
    for name in names:
        try:
            return version(name)
        except PackageNotFoundError:
            continue
    return "not installed"


def _driver() -> str:
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return "none found"
    text = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode() or "none found"


@cache
def versions() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "triton": _installed("triton", "triton-windows", "pytorch-triton"),
        "cupy": _installed("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "driver": _driver(),
    }
