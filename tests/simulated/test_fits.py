"""Whole fits on ptxrun: the trial chooses a compiled kernel, which then trains as well as the reference.

pytest -p simulated.ptx tests/simulated/test_fits.py -s [--multiprocessors 132 --data FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from fastrbm import BernoulliRBM, ReluRBM

if "simulated.ptx" not in sys.modules:
    pytest.skip("needs -p simulated.ptx", allow_module_level=True)

import ptxrun

pytestmark = [
    pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning"),
    pytest.mark.filterwarnings("error::fastrbm_kernels.errors.RouteWarning"),
]


@pytest.fixture
def problem(pytestconfig, digits):
    """Training rows, test rows and settings. On MNIST only the length of the fit is not the default."""
    if folder := pytestconfig.getoption("data"):
        arrays = np.load(Path(folder) / "mnist.npz")
        train, test = (arrays[name].reshape(-1, 784).astype(np.float32) / 255 for name in ("train", "test"))
        return train[:2560], test[:1000], {"n_iter": 2}
    return digits[:512], digits[512:], {"n_iter": 3, "n_components": 24}


def quality(model, rows):
    """The reconstruction error, or minus the pseudo-likelihood."""
    return -model.score(rows) if isinstance(model, ReluRBM) else -float(model.score_samples(rows > 0.5).mean())


@pytest.mark.parametrize("kind", [ReluRBM, BernoulliRBM])
@pytest.mark.parametrize("route", ["triton", "cuda"])
def test_a_fit_on_the_chosen_kernel_reaches_the_references_quality(route, kind, problem, monkeypatch):
    train, test, settings = problem
    model = kind(random_state=0, **settings)
    monkeypatch.setenv("FASTRBM_ROUTE", "reference")
    wanted = quality(clone(model).fit(train), test)
    halfway = quality(clone(model).set_params(n_iter=1).fit(train), test)
    monkeypatch.setenv("FASTRBM_ROUTE", route)
    got = quality(model.fit(train), test)
    print(f"\n{kind.__name__} on {model.route_}: {got:.5g}; reference {wanted:.5g}, after one epoch {halfway:.5g}")
    assert model.route_.partition("/")[0] == route and len(ptxrun.current().runs) >= settings["n_iter"]
    assert abs(got - wanted) < 0.2 * (halfway - wanted)
