"""Restricted Boltzmann Machines on fused GPU kernels."""

from importlib import import_module

__version__ = "0.1.0"

_HOMES = {
    "BernoulliRBM": "bernoulli_rbm",
    "DeepBeliefNetwork": "stack",
    "ReluLayer": "relu_layer",
    "ReluRBM": "relu_rbm",
    "TrainingWarning": "errors",
    "load": "storage",
}
__all__ = ["BernoulliRBM", "DeepBeliefNetwork", "ReluLayer", "ReluRBM", "TrainingWarning", "load"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fastrbm.bernoulli_rbm import BernoulliRBM
    from fastrbm.errors import TrainingWarning
    from fastrbm.relu_layer import ReluLayer
    from fastrbm.relu_rbm import ReluRBM
    from fastrbm.stack import DeepBeliefNetwork
    from fastrbm.storage import load


def __getattr__(name: str) -> object:
    """Imports on first use, so that `fastrbm --help` does not wait for PyTorch."""
    if name in _HOMES:
        return getattr(import_module(f"fastrbm.{_HOMES[name]}"), name)
    if name in ("ops", "nn", "interop", "plots"):
        return import_module(f"fastrbm.{name}")
    raise AttributeError(f"module 'fastrbm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
