"""Rewrites the docs' tables and the speed plot from benchmarks/results: python -m benchmarks.report.

A table goes between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import record
from benchmarks.problems import SHAPES

ROOT = Path(__file__).parents[1]
Row = dict[str, Any]
IMPUTERS = ("fastrbm", "neighbours", "iterative")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _grouped(rows: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 0.9995 else (seconds * 1e3, "ms") if seconds >= 9.995e-4 else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}"


def _caption(machine: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {machine[name]}" for name in ("python", "torch"))
    source = f"commit {machine['commit']}" if "commit" in machine else f"fastrbm {machine['fastrbm']}"
    return f"{machine['processor']}, {machine['device']}; {versions}; {source}."


def _speed_files() -> list[tuple[dict[str, str], list[Row]]]:
    """A GPU's results come before a CPU's."""
    return sorted(
        map(record.read, sorted(record.RESULTS.glob("speed-*.json"))), key=lambda f: f[0]["device"][:3] == "cpu"
    )


def _steps(rows: list[Row]) -> dict[tuple[str, str], dict[str, float]]:
    timed = (row for row in rows if row["work"] in SHAPES["cuda"] and "median" in row)
    cases = _grouped(timed, lambda row: (row["work"], row["size"]))
    return {case: {row["contestant"]: row["median"] for row in group} for case, group in cases.items()}


def steps() -> str:
    parts = []
    for machine, rows in _speed_files():
        cases = _steps(rows)
        rivals = list(dict.fromkeys(name for times in cases.values() for name in times if name != "fastrbm"))
        lines = [
            [
                *case,
                _duration(times["fastrbm"]),
                *(f"{times[r] / times['fastrbm']:.2f}×" if r in times else "" for r in rivals),
            ]
            for case, times in cases.items()
        ]
        parts += [_caption(machine), _table(["work", "rows × V × H", "fastrbm", *rivals], lines)]
    return "\n\n".join(parts)


def calls() -> str:
    """Tables with a column for each size, and one list for the works that have a single size."""
    parts = []
    for machine, rows in _speed_files():
        singles, parts = [], [*parts, _caption(machine)]
        for work, group in _grouped(
            (row for row in rows if row["work"] not in SHAPES["cuda"]), lambda r: r["work"]
        ).items():
            cells = {(row["contestant"], row["size"]): row.get("value") or _duration(row["median"]) for row in group}
            names, sizes = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
            if len(sizes) == 1:
                singles += [[work, size, name, cell] for (name, size), cell in cells.items()]
            else:
                parts.append(
                    _table([work, *sizes], ([n, *(cells.get((n, size), "") for size in sizes)] for n in names))
                )
        parts.append(_table(["work", "size", "contestant", "result"], singles))
    return "\n\n".join(parts)


_CPU_GOALS = {
    "PCD-1 epoch, MNIST, 128 × 784 × 500": 5,
    "PCD-1 epoch, MNIST, 10 × 784 × 256": 10,
    "PCD-1 epoch, half on, 128 × 805 × 300": 2.5,
    "sweep, 128 × 784 × 500": 10,
    "ReLU step, 1 × 784 × 500": 5,
    "ReLU step, 128 × 784 × 500": 3,
    "ReLU step, 1024 × 784 × 500": 3,
    "default fit, mushrooms, 23 hidden": 6,
    "log Z of the CD-25 model": 8,
    "default fit, 150 × 14": 0.87,
    "default fit, 150 × 256": 0.87,
}


def cpu_goals() -> str:
    machine, rows = record.read(record.RESULTS / "goals-cpu.json")
    works = _grouped((row for row in rows if row["work"] == "goals"), lambda row: row["size"])

    def cell(row: Row) -> str:
        ratio = row["theirs"] / row["ours"]
        missed = " **missed**" * (ratio < _CPU_GOALS[row["size"]])
        return f"{_duration(row['ours'])}, {ratio:.{1 if ratio > 2 else 2}f}×{missed}"

    lines = (
        [work, works[work][0]["contestant"], f"{goal}×", *map(cell, sorted(works[work], key=lambda r: r["threads"]))]
        for work, goal in _CPU_GOALS.items()
    )
    firsts = _grouped((row for row in rows if row["work"] != "goals"), lambda row: row["size"])
    compiling = ([kind, *(_duration(row["median"]) for row in group)] for kind, group in firsts.items())
    tables = (
        _table(["work", "against", "goal", "one thread", "two threads"], lines),
        _table(["extra time of a first fit", "empty cache", "filled cache"], compiling),
    )
    return "\n\n".join([_caption({**machine, "device": "cpu"}), *tables])


def _study(name: str) -> tuple[str, dict[str, list[Row]]]:
    machine, rows = record.read(record.RESULTS / f"{name}.json")
    return _caption(machine), _grouped(rows, lambda row: row["case"])


def _mean(rows: list[Row], name: str, digits: int = 2) -> str:
    values = np.array([row[name] for row in rows])
    error = f" ± {values.std(ddof=1) / np.sqrt(len(values)):.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{error}"


def weighting() -> str:
    caption, cases = _study("weighting")
    data, settings = (list(dict.fromkeys(parts)) for parts in zip(*(case.split(": ") for case in cases), strict=True))
    lines = ([setting, *(_mean(cases[f"{name}: {setting}"], "score") for name in data)] for setting in settings)
    return f"{caption}\n\n" + _table(["change from the base", *(name.split("_")[0] for name in data)], lines)


def published() -> str:
    caption, cases = _study("published")
    wanted = [
        ("adult, 23 hidden", "test log-likelihood", "-16.26 (Germain et al. 2015)", 2),
        ("mushrooms, 23 hidden", "test log-likelihood", "-15.15 (Germain et al. 2015)", 2),
        ("nltcs, 23 hidden", "test log-likelihood", "", 3),
        ("MNIST, 20 hidden", "test log-likelihood", "-150.11 (Burda et al. 2015)", 2),
        *((f"scikit-learn, {order}", "test log-likelihood", "", 1) for order in ("shuffled", "sorted")),
        ("quantum state", "fidelity, 10 hidden", "", 4),
        ("ReLU MNIST", "test error, 128 hidden", "", 5),
    ]
    lines = []
    for case, figure, rival, digits in wanted:
        rows = cases[case]
        worst = (max if "error" in figure else min)(row["score"] for row in rows)
        rival = f"{rows[0]['sklearn']:.1f} (scikit-learn)" if "sklearn" in rows[0] else rival
        seconds = (
            f"{np.mean([row['processor_seconds'] for row in rows]):.0f} s" if "processor_seconds" in rows[0] else ""
        )
        lines.append(
            [case, figure, _mean(rows, "score", digits), f"{worst:.{digits}f}", str(len(rows)), seconds, rival]
        )
    return f"{caption}\n\n" + _table(["case", "figure", "mean", "worst", "seeds", "fit", "to compare"], lines)


def annealing() -> str:
    cases = _study("published")[1]
    covered = [
        hit for rows in cases.values() for row in rows if "covered" in row for hit in np.atleast_1d(row["covered"])
    ]
    lines = [
        [str(row["seed"]), *(f"{row[name]:.2f}" for name in ("value", "forward", "reverse", "lower", "upper", "score"))]
        + [f"{row['processor_seconds']:.0f} s"]
        for row in cases["CD-25"]
    ]
    header = ["seed", "log Z", "forward", "reverse", "lower", "upper", "test log-likelihood", "time"]
    coverage = f"covered the exact value in {sum(covered)} of {len(covered)} trials"
    return f"{_table(header, lines)}\n\nOn enumerable trained models the interval {coverage}."


def _worst(rows: list[Row], name: str, digits: int = 3) -> str:
    return f"{max(abs(row[name]) for row in rows):.{digits}f}" if name in rows[0] else ""


def _lowest(rows: list[Row], name: str, digits: int = 2) -> str:
    return f"{min(row[name] for row in rows):.{digits}f}"


def modes() -> str:
    caption, cases = _study("modes")
    lines = [
        [case, _worst(rows, "model_to_data"), _worst(rows, "samples_to_model"), _worst(rows, "annealing_error", 2)]
        + [_lowest(rows, "jump_acceptance"), _lowest(rows, "score"), _worst(cases[f"{case}: stream"], "model_to_data")]
        for case, rows in cases.items()
        if ":" not in case
    ]
    header = ["case", "model to data", "samples to model", "log Z's error", "jumps accepted", "log-likelihood"]
    covered = [row["covered"] for rows in cases.values() for row in rows if "covered" in row]
    coverage = f"The annealed interval covered the exact log Z in {sum(covered)} of {len(covered)} fits."
    return f"{caption}\n\n{_table([*header, 'streamed model to data'], lines)}\n\n{coverage}"


def peers() -> str:
    cases, suffixes = _study("modes")[1], {"fastrbm": "", "rbms": ": rbms", "scikit-learn": ": scikit-learn"}

    def cell(row: Row) -> str:
        return f"{row['model_to_data']:.3f}, {row['score']:.1f}"

    names = [case.removesuffix(": rbms") for case in cases if case.endswith(": rbms")]
    lines = ([name.split(",")[0], *(cell(cases[name + end][0]) for end in suffixes.values())] for name in names)
    return _table(["case", *suffixes], lines)


def genomes() -> str:
    caption, cases = _study("genomes")
    lines = (
        [library, f"{row['score']:.1f}", f"{row['frequency_correlation']:.3f}", f"{row['pair_correlation']:.3f}"]
        for library, (row,) in cases.items()
    )
    return f"{caption}\n\n" + _table(["trained by", "test log-likelihood", "allele frequencies", "pairs"], lines)


def stability() -> str:
    caption, cases = _study("stability")
    models = _grouped(cases, lambda case: case.split(":")[0])
    fits = (
        [model, f"{cases[own[0]][0]['independent']:.0f}", *(_lowest(cases[case], "score", 0) for case in own)]
        for model, own in models.items()
        if "magnet" not in model
    )

    def errors(rows: list[Row]) -> str:
        return ", ".join(f"{max(abs(row[name]) for row in rows):.1%}" for name in ("energy", "magnetisation"))

    magnets = {model: own for model, own in models.items() if "magnet" in model}
    temperatures = [f"T = {case.split(': ')[1]}" for case in next(iter(magnets.values()))]
    tables = (
        _table(["log-likelihood", "independent columns", "3 epochs", "15 epochs", '"auto"'], fits),
        _table(
            ["errors", *temperatures], ([model, *(errors(cases[c]) for c in own)] for model, own in magnets.items())
        ),
    )
    return "\n\n".join([caption, *tables])


def mnist_500() -> str:
    caption, cases = _study("mnist_500")
    lines = [
        [case, f"{row['processor_seconds'] / 60:.0f} min", *(f"{row[name]:.2f}" for name in ("forward", "reverse"))]
        + [f"{row['lower']:.2f} to {row['upper']:.2f}"]
        for case, (row,) in cases.items()
    ]
    return f"{caption}\n\n" + _table(
        ["run", "processor time", "by forward log Z", "by reverse log Z", "interval"], lines
    )


def pretraining() -> str:
    caption, cases = _study("pretraining")
    lines = [
        [case, _mean(rows, "pretrained"), _mean(rows, "scratch")]
        + [
            f"{np.mean([row[name] for row in rows]):.0f} s"
            for name in ("pretraining_seconds", "seconds", "scratch_seconds")
        ]
        for case, rows in cases.items()
    ]
    header = ["network", "pretrained", "from scratch", "pretraining", "with fine-tuning", "scratch time"]
    return f"{caption}\n\n{_table(header, lines)}"


def filling() -> str:
    caption, cases = _study("tables")

    def errors(rows: list[Row], kind: str) -> list[str]:
        ours, *theirs = (np.mean([row[f"{name} {kind}"] for row in rows]) for name in IMPUTERS)
        missed = " **missed**" * bool(ours > 1.1 * min(theirs))
        return [", ".join(f"{error:.3f}" for error in (ours, *theirs)), f"{ours / min(theirs):.2f}{missed}"]

    lines = []
    for name in dict.fromkeys(case.split(":")[0] for case in cases):
        rows, held_out = cases[f"{name}: filling"], cases[f"{name}: held out"]
        scores = f"{_lowest(held_out, 'score')}, {_lowest(held_out, 'independent')}"
        seconds = f"{np.median([row['processor_seconds'] for row in rows]):.0f} s"
        lines.append([name, *errors(rows, "numbers"), *errors(rows, "categories"), seconds, scores])
    header = ["table", "numbers", "ratio", "categories", "ratio", "time", "log-likelihood"]
    return f"{caption}\n\n{_table(header, lines)}"


def proteins() -> str:
    caption, cases = _study("proteins")
    figures = [
        ("WW", "score", "test log-likelihood", 2),
        ("WW", "frequencies", "samples' correlation with the frequencies", 4),
        ("WW", "pairs", "and with the connected pair correlations", 3),
        ("lattice", "score", "test log-likelihood", 2),
        ("lattice", "ranking", "Spearman correlation with the folding probability", 3),
    ]
    lines = [
        [f"{case}: {title}", *(_mean(cases[case], f"{library} {figure}", digits) for library in ("fastrbm", "rbms"))]
        for case, figure, title, digits in figures
    ]
    for case, (row,) in cases.items():
        if "sweep" in case:
            ratio = row["rbms"] / row["fastrbm"]
            lines.append([f"WW: {case}", _duration(row["fastrbm"]), f"{_duration(row['rbms'])}, {ratio:.0f}×"])
        else:
            seconds = row["processor_seconds"]
            lines.append([f"{case}: training", _duration(seconds), f"5× that, at a rate of {row['rbms rate']}"])
    return f"{caption}\n\n{_table(['', 'fastrbm', 'rbms'], sorted(lines, key=lambda line: line[0][0]))}"


_SPEEDS = (steps, calls, cpu_goals)
_STUDIES = (
    weighting,
    published,
    annealing,
    modes,
    peers,
    genomes,
    stability,
    mnist_500,
    pretraining,
    filling,
    proteins,
)
TABLES = {table.__name__: table for table in (*_SPEEDS, *_STUDIES)}


def filled(page: str) -> str:
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}", page, flags=re.DOTALL)


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    machine, rows = _speed_files()[0]
    cases, figure = _steps(rows), Figure(figsize=(8, 5.5), dpi=100, layout="constrained")
    axes = figure.subplots()
    markers = {"compiled": "o", "eager": "s", "rbms": "^", "learnergy": "v", "scikit-learn": "D", "products": "|"}
    for name, marker in markers.items():
        points = [(times[name] / times["fastrbm"], line) for line, times in enumerate(cases.values()) if name in times]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label="bare products" if name == "products" else name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(cases)), [f"{work}, {size}" for work, size in cases])
    axes.set(
        xlabel="time relative to fastrbm (right of the line: fastrbm is faster)",
        title=f"Measured on {machine['device']}",
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=6, fontsize="small")
    figure.savefig(path)


if __name__ == "__main__":
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(filled(page.read_text()))
    plot(ROOT / "docs" / "images" / "speed.png")
