"""The versions and the device, as `fastrbm info`, `fastrbm check` and the benchmarks report them."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import fastrbm
from fastrbm.devices import resolve_device


def _installed(*names: str) -> str:
    for name in names:
        try:
            return version(name)
        except PackageNotFoundError:
            continue
    return "not installed"


def environment(device_name: str = "auto") -> dict[str, str]:
    """The versions, the device and the route that the operators will take there."""
    device = resolve_device(device_name)
    if device.type == "cuda":
        description = "{} ({}, sm_{}{})".format(
            device, torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device)
        )
    else:
        description = f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"
    return {
        "fastrbm": fastrbm.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _installed("triton"),
        "cupy": _installed("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "device": description,
        "route": "cpu",
    }
