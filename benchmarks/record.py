"""Results as JSON, stamped with the hardware, the versions and the commit."""

import json
import platform
import subprocess
from datetime import date
from pathlib import Path
from typing import Any

from fastrbm.environment import environment

RESULTS = Path(__file__).parent / "results"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())


def stamp(device: str = "auto") -> dict[str, str]:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, cwd=RESULTS.parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        commit = "unknown"
    return {**environment(device), "processor": _processor(), "commit": commit, "date": date.today().isoformat()}


def write(path: Path, machine: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """A line for each row, so that a change of results reads well as a diff."""
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(machine)},\n"rows": [\n{lines}\n]}}\n')


def read(path: Path) -> tuple[dict[str, str], list[dict[str, Any]]]:
    contents = json.loads(path.read_text())
    return contents["machine"], contents["rows"]
