"""The manual's examples run, its tables are those of the committed results, and the benchmark suite works."""

import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("script", sorted((ROOT / "docs" / "examples").glob("*.py")), ids=lambda script: script.name)
def test_an_example_script_passes_its_own_check(script, capsys):
    needs = {"rbms_sampling": "rbms", "cupy_caller": "cupy" if torch.cuda.is_available() else "numpy"}.get(script.stem)
    if needs and find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    runpy.run_path(str(script))
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text()
    assert report.filled(text) == text, "run python -m benchmarks.report"
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))


def test_the_benchmark_suite_checks_and_times_a_users_shape(tmp_path):
    options = ["--quick", "--shape", "16x40x20", "-k", "bench_step and not compiled", f"--results={tmp_path / 'out'}"]
    # pytest-benchmark switches itself off where it sees xdist's variables.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    subprocess.run([sys.executable, "-m", "benchmarks", *options], check=True, cwd=ROOT, env=variables)
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert {"fastrbm", "eager", "products", "scikit-learn"} <= {row["contestant"] for row in rows}
    assert all(row["size"] == "16 × 40 × 20" and row["median"] > 0 for row in rows)
