"""Where each route runs in tests: on the GPU if there is one, and else on whatever can stand in for it."""

import shutil
from typing import NamedTuple

import pytest
import torch
from cuda_only_pytorch import add_products_with_fp32_sums

from fastrbm_kernels import job as jobs
from fastrbm_kernels.job import Card, Job
from fastrbm_kernels.route import Route
from fastrbm_kernels.state import Rule, UpdateRule

CPU = torch.device("cpu")
# Few multiprocessors, since interpreters and emulators run them one at a time.
SMALL_CARD = Card(capability=90, multiprocessors=3, shared_memory=232448, name="stand-in")


class Place(NamedTuple):
    route: Route
    device: torch.device
    card: Card | None

    def job(
        self, kind, visible=37, hidden=19, rows=20, highest=False, dtype=None, weight_type=torch.float32, **options
    ):
        """`kind` is "sweeps", "updates", "jumps", "passes" or "steps"."""
        visible = options["units"].width if "units" in options else visible
        weight = torch.empty(visible, hidden, dtype=weight_type, device=self.device)
        if kind == "sweeps":
            dtype = dtype or torch.bool
            job = jobs.sweeps_job(weight, dtype, dtype, rows, highest, **options)
        elif kind == "jumps":
            job = jobs.jumps_job(weight, dtype or torch.float32, rows, options.pop("chains", rows), highest, **options)
        elif kind == "updates":
            chains, rule = options.pop("chains", rows), options.pop("rule", UpdateRule())
            job = jobs.updates_job(weight, dtype or torch.float32, torch.bool, rows, chains, rule, highest, **options)
        else:
            make = jobs.passes_job if kind == "passes" else jobs.steps_job
            job = make(weight, dtype or torch.float32, rows, options.pop("rule", Rule()), highest, **options)
        return job._replace(card=self.card)

    def variants(self, job: Job) -> list[str]:
        """Those that can run here. The test is skipped if the route refuses the job."""
        if reason := self.route.refuses(job):
            pytest.skip(f"{self.route.name} refuses: {reason}")
        variants = self.route.variants(job)
        if self.device.type == "cuda":
            return list(variants)
        on_ptxrun = self.card is not None and self.card.name == "ptxrun"
        # test_graph_route.py has what a CPU can show of torch.compile, and ptxrun does not know TMA.
        return [name for name in variants if name != "compiled" and not (on_ptxrun and name.endswith("tma"))]


def place_of(route: Route, request: pytest.FixtureRequest) -> Place:
    if route.name == "cpu":
        return Place(route, CPU, None)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    card = jobs.card_of(device)
    if card is not None and (reason := route.unavailable(card)):
        pytest.skip(f"{route.name} is unavailable: {reason}")
    if device == CPU:
        add_products_with_fp32_sums()
    if card is None and route.name == "triton":
        pytest.importorskip("triton")
        request.getfixturevalue("strict_launches")
    if card is None and route.name == "cuda":
        if shutil.which("g++") is None:
            pytest.skip("needs a GPU with CuPy, or g++")
        from cuda_emulator import submit

        request.getfixturevalue("monkeypatch").setattr("fastrbm_kernels.routes.cuda.loader.submit", submit)
    return Place(route, device, card or SMALL_CARD)
