"""Every tile size of every kernel compiles for each card, within its shared memory. No GPU is needed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
SIZES = ("small", "medium", "large", "fp32")
# These differ from the above only in their epilogues, so one card serves.
VARIANTS = ("stable-layer", "published-layer", "stable-passes", "sweeps", "clamped", "stable+ranks", "weighted+ranks")
JOBS = {
    **{
        f"sm_{card} {name}": (card, [f"{name}:{size}" for size in SIZES])
        for card in SHARED_MEMORY
        for name in ("stable", "published", "weighted", "annealing")
    },
    "sm_90 variants": (90, [f"{name}:small" for name in VARIANTS]),
    "sm_90 one by one": (90, ["stable:tiny", "weighted:tiny", "sweeps:tiny"]),
}


@pytest.mark.parametrize("name", JOBS)
def test_compiles_once_within_the_cards_limits(name):
    card, jobs = JOBS[name]
    script = Path(__file__).with_name("compile_kernels.py")
    run = subprocess.run([sys.executable, script, str(card), *jobs], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    results = [json.loads(line) for line in run.stdout.splitlines()]
    assert [result["job"] for result in results] == jobs
    for result in results:
        assert result["kernels"] and not result["recompiled"], "new seeds, rows or steps must not compile again"
        assert all(k["shared"] <= SHARED_MEMORY[card] and k["stack"] <= 512 for k in result["kernels"]), result
        uses = {word for kernel in result["kernels"] for word in kernel["uses"]}
        assert any("mma" in word for word in uses) != result["job"].endswith("fp32"), "tensor cores, but never for fp32"
        assert "cp.async" in uses or result["job"].endswith("tiny"), "operand loads must be pipelined"
