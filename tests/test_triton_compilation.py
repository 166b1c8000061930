"""Every variant of every Triton kernel compiles for each card, once, with no spills. No GPU is needed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
# Between them, these sizes are offered every variant that has 16-bit operands.
EVERY_VARIANT = ("mnist:small", "odd")
MAIN_OPERATIONS = ("stable", "published", "weighted", "annealing")
# These differ from the above only in their epilogues. They get the variants with the fewest registers to spare.
OTHER_OPERATIONS = (
    *("constant", "stable-layer", "published-layer", "stable-ranks", "published-ranks", "stable-passes"),
    *("published-passes", "sweeps", "clamped", "tempered-clamped", "weighted-ranks"),
)
MIXED_OPERATIONS = ("potts-sweeps", "potts-weighted", "mixed-annealing", "mixed-weighted")
MATRIX = [
    *((card, [f"{name}:{size}" for size in EVERY_VARIANT]) for card in SHARED_MEMORY for name in MAIN_OPERATIONS),
    *((card, ["published:fp32", "weighted:fp32"]) for card in SHARED_MEMORY),
    *((card, ["jumps:mnist", "jumps:odd"]) for card in SHARED_MEMORY),
    *((card, [f"{name}:mnist" for name in MIXED_OPERATIONS]) for card in (80, 90)),
    (80, [f"{name}:odd:large" for name in OTHER_OPERATIONS]),
    (90, [f"{name}:odd:large" for name in OTHER_OPERATIONS]),
    (90, [f"{name}:big:large-tma" for name in OTHER_OPERATIONS]),
    (90, [f"{name}:mnist:small" for name in OTHER_OPERATIONS]),
    (90, [f"{name}:tiny:small" for name in MAIN_OPERATIONS]),
]


def compiled(card, jobs):
    script = Path(__file__).with_name("compile_kernels.py")
    run = subprocess.run([sys.executable, script, str(card), *jobs], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    results = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(results) >= len(jobs)
    for result in results:
        name, size, variant = result["job"].split(":")
        uses = result["uses"]
        assert result["binaries"] == 1, "new rows, steps, ranks' phases or alignments must not compile again"
        assert result["stack"] == 0, result
        assert result["shared"] <= SHARED_MEMORY[card], result
        is_fp32 = size == "fp32" or name.startswith("mixed")
        assert any("mma" in word for word in uses) != is_fp32, "tensor cores, but never for fp32"
        assert ("cp.async.bulk.tensor" in uses) == variant.endswith("tma")
        assert "cp.async.cg" in uses or variant.endswith("tma"), "operand loads must be pipelined"
        assert "trap" in uses, "a barrier must give up in the end"
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("card", "jobs"), MATRIX, ids=[f"sm_{card} {jobs[0]}" for card, jobs in MATRIX])
def test_compiles_once_within_the_cards_limits(card, jobs):
    compiled(card, jobs)


def test_a_barrier_orders_tma_loads_on_both_sides():
    (result,) = compiled(90, ["sweeps:big:large-tma"])
    ptx = Path(result["ptx"]).read_text()
    # Blocks need not lie in the order in which they run, so this goes by what each fence is next to.
    events = " ".join(re.findall(r"fence\.proxy\.async\.global|bar\.sync|st\.global|cp\.async\.bulk\.tensor", ptx))
    assert events.count("fence.proxy.async.global") == 2
    assert "fence.proxy.async.global bar.sync" in events, "a writer fences before its block arrives"
    assert "bar.sync fence.proxy.async.global" in events, "a reader fences after its block is released"
