"""Compiles the Triton kernels for a card that is not there, and prints a line of JSON for each variant.

    python tests/compile_kernels.py CAPABILITY OPERATION:SIZE[:VARIANT] ...

OPERATIONS and SIZES list the names. The prepared operations run against a stand-in driver whose launches do nothing,
so Triton specialises exactly as it would on a GPU, and a warm call takes only the host's time.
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
from torch.utils._pytree import tree_map_only  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import _allocation  # noqa: E402

from fastrbm_kernels.job import JUMPS, PASSES, STEPS, SWEEPS, UPDATES, Card, Job  # noqa: E402
from fastrbm_kernels.mixed import Mixed  # noqa: E402
from fastrbm_kernels.routes.triton import TritonRoute  # noqa: E402
from fastrbm_kernels.state import Rule, UpdateRule  # noqa: E402
from fastrbm_kernels.trial.problems import Maker  # noqa: E402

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
# Rows, visible units, hidden units, and whether operands are fp32. Odd widths leave the caller's rows unaligned.
SIZES = {
    "mnist": (128, 784, 500, False),
    "wide": (2048, 784, 500, False),
    "big": (4096, 3072, 1024, False),
    "odd": (2048, 805, 301, False),
    "fp32": (128, 784, 500, True),
    "tiny": (1, 1, 1, False),
}
_MIXED = Mixed(gaussian=30, binary=5, groups=(3, 7))
_STEPS = {"operation": STEPS, "visible_type": torch.float32}
_SWEEPS = {"operation": SWEEPS, "visible_type": torch.bool, "hidden_type": torch.bool}
_UPDATES = {"operation": UPDATES, "visible_type": torch.uint8, "hidden_type": torch.bool, "rule": UpdateRule()}
OPERATIONS = {
    "stable": _STEPS | {"rule": Rule()},
    "published": _STEPS | {"rule": Rule("published")},
    "constant": _STEPS | {"rule": Rule("constant", constant_step=1e-3)},
    "stable-layer": _STEPS | {"rule": Rule(), "hidden_type": torch.float32},
    "published-layer": _STEPS | {"rule": Rule("published"), "hidden_type": torch.float32},
    "stable-ranks": _STEPS | {"rule": Rule(), "distributed": True},
    "published-ranks": _STEPS | {"rule": Rule("published"), "distributed": True},
    "stable-passes": _STEPS | {"rule": Rule(), "operation": PASSES},
    "published-passes": _STEPS | {"rule": Rule("published"), "operation": PASSES},
    "sweeps": _SWEEPS,
    "annealing": _SWEEPS | {"tempered": True},
    "clamped": _SWEEPS | {"clamped": True, "visible_type": torch.float32},
    "tempered-clamped": _SWEEPS | {"tempered": True, "clamped": True, "visible_type": torch.float64},
    "weighted": _UPDATES,
    "weighted-ranks": _UPDATES | {"distributed": True},
    "potts-sweeps": _SWEEPS | {"units": Mixed(groups=(21,) * 31)},
    "potts-weighted": _UPDATES | {"units": Mixed(groups=(21,) * 31)},
    "mixed-annealing": _SWEEPS | {"units": _MIXED, "tempered": True, "visible_type": torch.float32},
    "mixed-weighted": _UPDATES | {"units": _MIXED, "visible_type": torch.float32},
    "jumps": {"operation": JUMPS, "visible_type": torch.float32, "hidden_type": torch.bool},
}
INSTRUCTIONS = (
    "mma.sync",
    "wgmma",
    "tcgen05.mma",
    "cp.async.cg",
    "cp.async.bulk.tensor",
    "fence.proxy.async.global",
    "trap",
)


def job_named(operation, size, card):
    rows, visible, hidden, highest = SIZES[size]
    fields = OPERATIONS[operation]
    return Job(
        device=torch.device("cpu"),
        card=card,
        visible=fields["units"].width if "units" in fields else visible,
        hidden=hidden,
        weight_type=torch.float32,
        highest=highest,
        rows=0 if fields["operation"] == SWEEPS else rows,
        chains=rows if fields["operation"] in (SWEEPS, UPDATES, JUMPS) else 0,
        **fields,
    )


def install_stand_in_driver(card, binaries):
    """Each binary that is loaded adds its figures to `binaries`."""

    def read_instructions(module, function, name, files, key):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        binaries.append({"uses": [word for word in INSTRUCTIONS if word in ptx], "ptx": files[f"{name}.ptx"]})

    def load_binary(name, binary, shared, device):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        binaries[-1].update(registers=registers, stack=stack, shared=shared)
        return 1, 1, registers, stack, 1024

    def launcher_for(source, metadata):
        expected = 9 + len(source.signature)  # the grid and hooks, then every parameter

        def launcher(*arguments):
            assert len(arguments) == expected
            if metadata.global_scratch_size:
                _allocation._allocator.get()(metadata.global_scratch_size, metadata.global_scratch_align, 0)

        return launcher

    triton.knobs.runtime.kernel_load_start_hook.add(read_instructions)
    # Profilers set such a hook, and then Triton turns every constant of a kernel into JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: None
    utils = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": card.shared_memory},
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        launcher_cls=launcher_for,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def cpu_seconds():
    return time.process_time() + os.times().children_user


def warm_microseconds(operation, call):
    times = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(200):
            operation(*call)
        times.append((time.process_time() - start) / 200)
    return 1e6 * min(times)


def measure(job, variant, binaries):
    binaries.clear()
    route, maker = TritonRoute(), Maker(job)
    operation, call = route.prepare(job, variant), maker.call(steps=1, rows=1, chains=1)
    start = cpu_seconds()
    operation(*call)
    seconds = cpu_seconds() - start
    # Nothing else about a call may lead to another binary, even in an operation that is prepared anew.
    route.prepare(job, variant)(*tree_map_only(torch.Tensor, misaligned, maker.call(steps=16, rows=32, chains=48)))
    assert _allocation._allocator.get() is allocator_at_start
    host = None if job.distributed else round(warm_microseconds(operation, call), 1)
    return {"binaries": len(binaries), **binaries[0], "seconds": round(seconds, 1), "host_us": host}


def main(capability, *names):
    card, binaries = CARDS[int(capability)], []
    install_stand_in_driver(card, binaries)
    for name in names:
        operation, size, *variants = name.split(":")
        job = job_named(operation, size, card)
        for variant in variants or TritonRoute().variants(job):
            print(json.dumps({"job": f"{operation}:{size}:{variant}", **measure(job, variant, binaries)}), flush=True)


allocator_at_start = _allocation._allocator.get()

if __name__ == "__main__":
    main(*sys.argv[1:])
