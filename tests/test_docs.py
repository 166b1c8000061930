"""The manual's examples run, its tables are those of the committed results, and the benchmark suite works."""

import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# What each page's examples leave behind, as expressions in their own names.
OUTCOMES = {
    "README.md": [
        "features.shape == (1797, 32) and rbm.score(X > 0.5) > -21",
        "network(torch.tensor(X).float()).shape == (1797, 16)",
        "(new_wines.target == 2).all() and 11 < new_wines.alcohol.mean() < 15",
    ],
    "api.md": [
        "np.square(relu.inverse_transform(codes) - X).mean() < 0.2 * X.var(0).mean()",
        "bernoulli.score(X > 0.5) > -22 and layer.score(X[:, :32], X[:, 32:]) > 0.1",
    ],
    "backend.md": [
        "log.shape[0] == 10 and log[-1, 0] < log[0, 0]",
        "set(hidden.unique().tolist()) == {0, 1} and not torch.equal(visible, data.round())",
    ],
    "checking-samples.md": [
        "result.pair_correlation.value > 0.8 and abs(independent.pair_correlation.value) < 0.2",
        "independent.frequency_gap.value == 0 and independent.nearest_distance.value > result.nearest_distance.value",
    ],
    "files.md": [
        "np.allclose(inputs, [[0, 1], [0.2, 0]]) and np.array_equal(later, inputs)",
        "np.allclose(pixels, [[0, 255], [51, 0]])",
    ],
    "likelihood.md": [
        "log_z.exact and log_z.lower == log_z.value == log_z.upper and per_row.mean() > -21",
        "np.abs(samples.mean(0) - X.mean(0)).mean() < 0.06",
        "np.array_equal(bottom_halves[:, :32], X[:5, :32]) and np.abs(bottom_halves - X[:5]).mean() < 0.15",
    ],
    "pretraining.md": [
        "(predicted == y).mean() > 0.9",
        "(autoencoder(torch.tensor(X).float()) - torch.tensor(X)).square().mean() < -stack.score(X)",
    ],
    "proteins.md": [
        "contact == (2, 9) and np.mean([design[2] + design[9] in ('KE', 'EK') for design in designs]) > 0.9",
        "effects.loc[0, 'A'] < -4 and effects.loc[2, family.iloc[0][9]] < -2 and abs(effects.loc[5, 'A']) < 1",
    ],
    "tables.md": [
        "filled.mask(hidden).equals(holed) and (filled.species == flowers.species)[hidden[:, 4]].mean() > 0.8",
        "(filled.iloc[:, 2] - flowers.iloc[:, 2])[hidden[:, 2]].abs().mean() < 0.5",
        "1.2 < setosas.iloc[:, 2].mean() < 2 and surprise.mean() < 3.5",
    ],
    "scaling.md": ["model.n_iter_ == 3 and -model.score(X) < 0.3 * X.var(0).mean()"],
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_do_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)
    torch.manual_seed(0)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert [outcome for outcome in OUTCOMES[page.name] if not eval(outcome, {"np": np, "torch": torch}, names)] == []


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
