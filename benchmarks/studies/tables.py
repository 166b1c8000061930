"""Filling a fifth of a table's cells, beside scikit-learn's imputers; and held-out rows beside independent columns."""

import time
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from benchmarks.studies.study import Study
from fastrbm import RBM

HIDDEN_SHARE, FILLING_SEEDS, FITTING_SEEDS = 0.2, 3, 10
TITANIC = ["survived", "pclass", "sex", "age", "sibsp", "parch", "fare", "embarked"]
NAMES = ("penguins", "titanic", "iris", "wine", "diabetes", "breast cancer")


@cache
def table(name: str, folder: Path) -> pd.DataFrame:
    """Its complete rows."""
    if name in ("penguins", "titanic"):
        frame = pd.read_csv(folder / "raw" / f"{name}.csv", usecols=TITANIC if name == "titanic" else None)
    else:
        options = {"scaled": False} if name == "diabetes" else {}
        frame = getattr(datasets, f"load_{name.replace(' ', '_')}")(as_frame=True, **options).frame
    return frame.dropna().reset_index(drop=True)


def _with_indicators(imputer: Any, holed: pd.DataFrame, numbers: list[str]) -> pd.DataFrame:
    """It gets standardised numbers, and an indicator for each category."""
    mean, deviation = holed[numbers].mean(), holed[numbers].std()
    words = {
        name: pd.get_dummies(holed[name], dtype=float).mask(holed[name].isna()) for name in holed.drop(columns=numbers)
    }
    blocks = [(holed[numbers] - mean) / deviation, *words.values()]
    filled = np.hsplit(imputer.fit_transform(np.hstack(blocks)), np.cumsum([block.shape[1] for block in blocks]))
    categories = {
        name: block.columns[part.argmax(1)] for (name, block), part in zip(words.items(), filled[1:], strict=False)
    }
    return (pd.DataFrame(filled[0], columns=numbers) * deviation + mean).assign(**categories)


def _with_numbered_categories(imputer: Any, holed: pd.DataFrame, numbers: list[str]) -> pd.DataFrame:
    """A regression learns little of one indicator while the others are missing too, so this suits it better."""
    words = {name: holed[name].astype("category").cat for name in holed.drop(columns=numbers)}
    coded = holed.assign(**{name: word.codes.where(word.codes >= 0) for name, word in words.items()})
    mean, deviation = coded.mean(), coded.std()
    filled = pd.DataFrame(imputer.fit_transform((coded - mean) / deviation), columns=coded.columns) * deviation + mean
    for name, word in words.items():
        filled[name] = word.categories[filled[name].round().clip(0, len(word.categories) - 1).astype(int)]
    return filled


def filling(seed: int, truth: pd.DataFrame, settings: dict[str, Any] | None = None) -> dict[str, Any]:
    """The root mean squared error of standardised numbers, and the share of wrong categories."""
    hidden = pd.DataFrame(np.random.default_rng(seed).random(truth.shape) < HIDDEN_SHARE, columns=truth.columns)
    holed, start = truth.mask(hidden), time.process_time()
    model = RBM(random_state=seed, **settings or {}).fit(holed)
    results = {"fastrbm": model.impute(holed)}
    figures: dict[str, Any] = {"processor_seconds": time.process_time() - start}
    numbers = [name for name, kind in model.kinds_.items() if kind == "gaussian"]
    words = [name for name in truth if name not in numbers]
    results["neighbours"] = _with_indicators(KNNImputer(n_neighbors=10), holed, numbers)
    results["iterative"] = _with_numbered_categories(IterativeImputer(random_state=0), holed, numbers)
    for name, filled in results.items():
        errors = ((filled[numbers] - truth[numbers]) / truth[numbers].std()).to_numpy()[hidden[numbers]]
        wrong = (filled[words].to_numpy() != truth[words].to_numpy())[hidden[words]]
        figures |= {f"{name} numbers": float(np.sqrt(np.mean(errors**2))), f"{name} categories": float(wrong.mean())}
    return figures


def held_out(seed: int, truth: pd.DataFrame, settings: dict[str, Any] | None = None) -> dict[str, Any]:
    train = truth.sample(frac=0.8, random_state=0)
    model = RBM(random_state=seed, **settings or {}).fit(train)
    # A vanishing rate and no weights leave each column with its own distribution.
    independent = RBM(1, learning_rate=1e-12, n_iter=1).fit(train)
    independent.intercept_visible_ = independent.intercept_visible_ + independent.components_[0] / 2
    independent.components_ = 0 * independent.components_
    test = truth.drop(train.index)
    return {
        "score": model.score(test),
        "independent": independent.score(test),
        "collapses": model.diagnostics_["collapses"],
    }


if __name__ == "__main__":
    study = Study("tables", __doc__)
    warnings.simplefilter("ignore")
    for name in NAMES:
        for seed in range(FILLING_SEEDS):
            study.run(f"{name}: filling", seed, filling, table(name, study.options.data))
        for seed in range(FITTING_SEEDS):
            study.run(f"{name}: held out", seed, held_out, table(name, study.options.data))
