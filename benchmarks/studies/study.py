"""What the studies share: their options, their data and a results file that a broken run goes on from."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import record
from fastrbm import TrainingWarning


class Study:
    def __init__(
        self, name: str, description: str | None, parser: argparse.ArgumentParser | None = None, needs_data: bool = True
    ) -> None:
        parser = parser or argparse.ArgumentParser()
        parser.description = description
        parser.add_argument("--data", type=Path, required=needs_data, help="the folder described in docs/likelihood.md")
        parser.add_argument("--output", type=Path, default=record.RESULTS / f"{name}.json")
        parser.add_argument("--keep", action="store_true", help="keep the results already in the output file")
        parser.add_argument("--only", default="", help="run only the cases whose name contains this")
        self.options, self.machine = parser.parse_args(), record.stamp()
        self.rows = record.read(self.options.output)[1] if self.options.keep and self.options.output.exists() else []
        warnings.simplefilter("ignore", TrainingWarning)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.options.data / f"{name}.npz") as file:
            return dict(file)

    def grey_mnist(self) -> dict[str, np.ndarray]:
        arrays = self.arrays("mnist")
        return {name: values if "labels" in name else values / np.float32(255) for name, values in arrays.items()}

    def run(self, case: str, seed: int, measure: Callable[..., dict[str, Any]], *arguments: Any) -> None:
        if self.options.only in case and not any((row["case"], row["seed"]) == (case, seed) for row in self.rows):
            figures = {
                k: float(f"{v:.7g}") if isinstance(v, float) else v for k, v in measure(seed, *arguments).items()
            }
            self.rows.append({"case": case, "seed": seed, **figures})
            print(self.rows[-1], flush=True)
            record.write(self.options.output, self.machine, self.rows)
