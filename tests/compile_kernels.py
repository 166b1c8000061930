"""Compiles the Triton kernels for a card that is not there, and prints each one's resources as a line of JSON.

    python tests/compile_kernels.py 90 [JOB ...]

The real launchers run on empty tensors against a stand-in driver, so Triton specialises exactly as it would on a GPU.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from fastrbm_kernels.routes.triton import adaptive, gibbs, weighted  # noqa: E402
from fastrbm_kernels.routes.triton.plan import Card, plan_triton  # noqa: E402
from fastrbm_kernels.state import AdaptiveState, Parameters, Rule, Tempering, UpdateRule, WeightedState  # noqa: E402

CARDS = {
    card.capability: card
    for card in [
        Card(80, 108, 166912),
        Card(89, 128, 101376),
        Card(90, 132, 232448),
        Card(100, 148, 232448),
        Card(120, 170, 101376),
    ]
}
# One shape for each tile size that the planner has.
SIZES = {
    "small": (128, 784, 500, False),
    "medium": (2048, 784, 500, False),
    "large": (4096, 3072, 1024, False),
    "fp32": (128, 784, 500, True),
    "tiny": (1, 1, 1, False),
}


def stand_in_driver(card, report):
    def load_binary(name, binary, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        report[-1].update(kernel=name, registers=registers, stack=stack, shared=shared)
        return 1, 1, registers, stack, 1024

    def launcher_for(source, metadata):
        def launcher(*arguments):
            assert len(arguments) == 9 + len(source.signature), "the grid and hooks, then every parameter"

        return launcher

    def read_instructions(module, function, name, files, key):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        report.append({"uses": [word for word in ("mma.sync", "wgmma", "tcgen05.mma", "cp.async") if word in ptx]})

    triton.knobs.runtime.kernel_load_start_hook.add(read_instructions)
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        launcher_cls=launcher_for,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": card.shared_memory},
        ),
    )


def launch(operation, rows, visible, hidden, highest, card, steps=1):
    """`operation` is a name, with "+ranks" for the phases that several ranks use."""
    name, _, ranks = operation.partition("+")
    all_reduce, tail = (
        (lambda tensor: None) if ranks else None,
        (highest, plan_triton(rows, visible, hidden, highest, card)),
    )
    w, v, h = torch.empty(visible, hidden), torch.empty(visible), torch.empty(hidden)
    x, y, rng = torch.empty(rows, visible), torch.empty(rows, hidden, dtype=torch.bool), torch.tensor([steps, 0])
    order, schedule = torch.arange(rows * steps + steps)[steps:], torch.ones(2 * steps)[steps:]
    relu, rule = AdaptiveState(w, v, h, w, v, h, v, h, v), Rule(name.split("-")[0])
    if name in ("sweeps", "annealing", "clamped"):
        tempering = Tempering(torch.ones(steps + 1, 1).expand(-1, rows), v) if name == "annealing" else None
        clamped = x > 0 if name == "clamped" else None
        gibbs.gibbs_sweeps(x, y, Parameters(w, v, h), rng, steps, tempering, clamped, 0, *tail)
    elif name == "weighted":
        state = WeightedState(w, v, h, w, v, h, v, y, rng)
        weighted.weighted_updates(x.byte(), order, schedule, schedule, state, UpdateRule(steps), 0, all_reduce, *tail)
    elif name.endswith("-passes"):
        adaptive.adaptive_passes(x, relu, rule, *tail)
    else:
        targets = y.float() if name.endswith("-layer") else None
        adaptive.adaptive_steps(x, targets, order, schedule, relu, rule, all_reduce, *tail)


def main(capability, *jobs):
    card, report = CARDS[int(capability)], []
    triton.runtime.driver.set_active(stand_in_driver(card, report))
    for job in jobs:
        operation, size = job.split(":")
        rows, *rest = SIZES[size]
        report.clear()
        start = time.process_time() + os.times().children_user
        launch(operation, rows, *rest, card)
        seconds, compiled = time.process_time() + os.times().children_user - start, len(report)
        launch(operation, rows + 3, *rest, card, steps=3)
        launch(operation, rows + 3, *rest, card, steps=3)  # this one takes the cached launchers
        result = {"job": job, "seconds": round(seconds, 1), "recompiled": len(report) - compiled, "kernels": report}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
