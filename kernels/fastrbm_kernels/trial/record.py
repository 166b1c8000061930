"""Outcomes of trials, on disk: a folder for each card and set of versions, and in it a file for each job.

A cache that is damaged, or cannot be written, costs time and nothing else.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from fastrbm_kernels.cache import cache_folder, digest, source_digest
from fastrbm_kernels.job import Card, Job
from fastrbm_kernels.toolchain import versions
from fastrbm_kernels.trial.entrant import Outcome, Status
from fastrbm_kernels.trial.timing import Timing


def _folder_of(card: Card | None) -> Path:
    return cache_folder() / digest(card, versions(), source_digest())


def _outcome(entry: dict[str, Any]) -> Outcome:
    timing = entry["timing"] and Timing(*map(float, entry["timing"]))
    return Outcome(Status(entry["status"]), str(entry["detail"]), timing or None)


def _read(path: Path) -> tuple[str, dict[str, Outcome]]:
    try:
        contents = json.loads(path.read_bytes())
        return str(contents["job"]), {name: _outcome(entry) for name, entry in contents["outcomes"].items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return "", {}


class Record:
    """One job's outcomes. Those of a longer trial are kept apart, or a later trial could change an earlier choice."""

    def __init__(self, job: Job, seconds: float) -> None:
        self.job, self.seconds = job, seconds
        # Cards of one model share their records.
        self.path = _folder_of(job.card) / f"{digest(job._replace(device=job.device.type), seconds)}.json"  # type: ignore[arg-type]

    @property
    def description(self) -> str:
        return self.job.description + (f", in {self.seconds:.0f} s" if self.seconds else ", checked only")

    def read(self) -> dict[str, Outcome]:
        return _read(self.path)[1]

    def write(self, outcomes: dict[str, Outcome]) -> None:
        entries = {name: vars(outcome) for name, outcome in outcomes.items() if outcome.status != Status.NO_MEMORY}
        with suppress(OSError), tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
            draft = Path(folder, self.path.name)
            draft.write_text(json.dumps({"job": self.description, "outcomes": entries}, indent=1))
            draft.replace(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Ranks and parallel workers meet a job together. One holds the trial, and the others read its outcomes."""
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a timeout is an OSError too
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=self.seconds + 10))
            yield


def recorded_jobs(card: Card | None) -> list[tuple[str, dict[str, Outcome]]]:
    """The description and outcomes of each job that has had a trial on this card."""
    records = map(_read, _folder_of(card).glob("*.json"))
    return sorted((record for record in records if record[1]), key=lambda record: record[0])
