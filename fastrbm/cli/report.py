"""What a command returns, and how that is shown as text."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]


def as_text(report: Report) -> str:
    return "\n".join(_lines({name.replace("_", " "): value for name, value in report.items()}))


def _lines(report: Report, indent: str = "") -> Iterator[str]:
    for name, value in report.items():
        if value and isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{name}: {_shown(value)}"


def _shown(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return ", ".join(map(_shown, value)) or "none"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
