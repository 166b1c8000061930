"""Results as JSON, stamped with the hardware, the versions and the commit."""

import json
import subprocess
from pathlib import Path
from typing import Any

from fastrbm.cli.environment import machine

RESULTS = Path(__file__).parent / "results"


def stamp(device: str = "auto") -> dict[str, str]:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, cwd=RESULTS.parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        commit = "unknown"
    return {**machine(device), "commit": commit}


def write(path: Path, stamped: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """A line for each row, so that a change of results reads well as a diff."""
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(stamped)},\n"rows": [\n{lines}\n]}}\n')


def read(path: Path) -> tuple[dict[str, str], list[dict[str, Any]]]:
    contents = json.loads(path.read_text())
    return contents["machine"], contents["rows"]
