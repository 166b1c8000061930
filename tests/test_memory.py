"""Counts the tensors that a fit holds at once: the data, a few copies of W, and a few batches.

The route is a stub, so its scratch space is not in these counts.
"""

import weakref

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastrbm import BernoulliRBM, ReluLayer, ReluRBM
from fastrbm.training import loop
from fastrbm_kernels import select
from fastrbm_kernels.job import STEPS
from fastrbm_kernels.state import LOG_WIDTH

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")
UNITS = 1024
W_BYTES = 4 * UNITS**2
DATA = np.random.default_rng(0).random((32, UNITS), np.float32)
SHORT = {"n_iter": 3, "batch_size": 8, "random_state": 0, "device": "cpu"}


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        self.storages.update(tensor.untyped_storage() for tensor in tensors)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def idle_route(job, **options):
    if job.operation == STEPS:
        return select.Choice("idle", lambda data, targets, order, cooldown, *_: torch.zeros(len(cooldown), LOG_WIDTH))
    return select.Choice("idle", lambda data, order, rates, *_: torch.ones(len(rates), dtype=torch.bool))


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(
    ("model", "copies", "validated_copies"),
    [
        (ReluRBM(UNITS, **SHORT), 4, 5),
        (ReluLayer(**SHORT), 6, 6),
        (BernoulliRBM(UNITS, learning_rate=0.1, **SHORT), 3, 4),
        (BernoulliRBM(UNITS, **SHORT), 6, 7),
        (BernoulliRBM(UNITS, beta=0.5, **SHORT), 7, 8),
    ],
    ids=["relu", "layer", "plain PCD", "averaged", "averaged and weighted"],
)
def test_a_fit_holds_so_many_copies_of_w(model, copies, validated_copies, validated, monkeypatch):
    monkeypatch.setattr(select, "choose", idle_route)
    monkeypatch.setattr(loop, "steps_between_waits", lambda *_: 3)
    validation = (DATA, DATA) if isinstance(model, ReluLayer) else DATA
    with PeakBytes() as counter:
        clone(model).fit(DATA, DATA, validation=validation if validated else None)
    # The check for collapse scores rows while every copy is alive.
    spare = 0.8 if getattr(model, "learning_rate", None) == "auto" else 0.5
    assert 0 <= counter.peak / W_BYTES - (validated_copies if validated else copies) < spare
