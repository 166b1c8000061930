"""The versions, the device and its routes, as `fastrbm info`, `fastrbm check` and the benchmarks report them."""

import platform
from datetime import date
from pathlib import Path
from typing import Any

import torch

import fastrbm
from fastrbm.runtime.devices import resolve_device
from fastrbm_kernels import select
from fastrbm_kernels.cache import cache_folder
from fastrbm_kernels.job import card_of
from fastrbm_kernels.toolchain import versions
from fastrbm_kernels.trial.entrant import Outcome
from fastrbm_kernels.trial.record import recorded_jobs


def _availability(device: torch.device) -> dict[str, str | None]:
    """For each route, why it cannot run on this device."""
    card = card_of(device)
    reasons = {route.name: route.unavailable(card) for route in select.ROUTES}
    return reasons if device.type == "cpu" else reasons | {"cpu": "the device is a GPU"}


def _route(device: torch.device) -> str:
    reasons = _availability(device)
    if pin := select.pinned():
        if reason := reasons[select.route_named(pin).name]:
            raise ValueError(f"FASTRBM_ROUTE={pin} cannot run on {device}: {reason}.")
        return pin
    usable = [name for name, reason in reasons.items() if not reason and name != "reference"] or ["reference"]
    return usable[0] if len(usable) == 1 else f"{usable[-1]} for small jobs, else the fastest of {', '.join(usable)}"


def environment(device_name: str = "auto") -> dict[str, str]:
    device = resolve_device(device_name)
    if card := card_of(device):
        description = f"{device} ({card.name}, sm_{card.capability})"
    elif device.type == "cuda":
        description = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        description = f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"
    return {
        "fastrbm": fastrbm.__version__,
        "python": platform.python_version(),
        **versions(),
        "device": description,
        "route": _route(device),
    }


def machine(device_name: str = "auto") -> dict[str, str]:
    """What a file of results is stamped with."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {**environment(device_name), "processor": next(names, platform.processor()), "date": str(date.today())}


def _standings(outcomes: dict[str, Outcome]) -> dict[str, str]:
    times = {name: outcome.timing.median for name, outcome in outcomes.items() if outcome.timing}
    ranked = sorted(times, key=times.__getitem__)
    timed = {
        name: f"{times[name] * 1e6:,.1f} µs, {'slower' if place else 'fastest'}" for place, name in enumerate(ranked)
    }
    return timed | {name: str(outcome) for name, outcome in outcomes.items() if name not in timed}


def routes(device_name: str = "auto") -> dict[str, Any]:
    """Which routes can run on the device, and how they did in each trial that it has held. This holds none."""
    device = resolve_device(device_name)
    roles = {"reference": "available, as the last resort"}
    reasons = _availability(device)
    report: dict[str, Any] = {
        "routes": {name: f"no: {why}" if why else roles.get(name, "available") for name, why in reasons.items()}
    }
    if card := card_of(device):
        report["cache"] = str(cache_folder())
        report["trials"] = {job: _standings(outcomes) for job, outcomes in recorded_jobs(card)}
    return report
