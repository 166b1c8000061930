"""Restricted Boltzmann Machines on fused GPU kernels."""

from importlib import import_module

__version__ = "0.1.0"

_HOMES = {
    "BernoulliRBM": "estimators.bernoulli_rbm",
    "Comparison": "comparison",
    "DeepBeliefNetwork": "estimators.stack",
    "RBM": "estimators.rbm",
    "ReluLayer": "estimators.relu_layer",
    "ReluRBM": "estimators.relu_rbm",
    "TrainingWarning": "errors",
    "compare": "comparison",
    "load": "estimators.loading",
}
__all__ = [
    "BernoulliRBM",
    "Comparison",
    "DeepBeliefNetwork",
    "RBM",
    "ReluLayer",
    "ReluRBM",
    "TrainingWarning",
    "compare",
    "load",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fastrbm.comparison import Comparison, compare
    from fastrbm.errors import TrainingWarning
    from fastrbm.estimators.bernoulli_rbm import BernoulliRBM
    from fastrbm.estimators.loading import load
    from fastrbm.estimators.rbm import RBM
    from fastrbm.estimators.relu_layer import ReluLayer
    from fastrbm.estimators.relu_rbm import ReluRBM
    from fastrbm.estimators.stack import DeepBeliefNetwork


def __getattr__(name: str) -> object:
    """Imports on first use, so that `fastrbm --help` does not wait for PyTorch."""
    if name in _HOMES:
        return getattr(import_module(f"fastrbm.{_HOMES[name]}"), name)
    if name in ("comparison", "errors", "files", "interop", "nn", "ops", "plots"):
        return import_module(f"fastrbm.{name}")
    raise AttributeError(f"module 'fastrbm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
