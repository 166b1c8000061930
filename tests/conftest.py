import atexit
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from sklearn.datasets import load_digits

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch.set_num_threads(1)
# Processes that tests start use this checkout too, installed or not.
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.getenv("PYTHONPATH")])])
os.environ["OMP_NUM_THREADS"] = "1"
# The user's own records of trials are neither read nor written.
os.environ["FASTRBM_CACHE"] = tempfile.mkdtemp(prefix="fastrbm-tests-")
atexit.register(shutil.rmtree, os.environ["FASTRBM_CACHE"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def digits():
    return (load_digits().data / 16).astype(np.float32)


@pytest.fixture(scope="session")
def binary_digits(digits):
    return digits > 0.5
