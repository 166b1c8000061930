"""Weighted-chain updates on CuPy arrays, in place. With no GPU the same code runs on NumPy."""

import torch
from sklearn.datasets import load_digits

from fastrbm import BernoulliRBM, ops

if torch.cuda.is_available():
    import cupy as xp
else:
    import numpy as xp

xp.random.seed(0)
data = xp.asarray(load_digits().data > 7)
parameters = (xp.random.randn(64, 16).astype("f4") / 10, xp.zeros(64, "f4"), xp.zeros(16, "f4"))
state = ops.weighted_state(parameters, data.mean(0).astype("f4"), n_chains=128)

order = xp.concatenate([xp.random.permutation(len(data)) for _ in range(70)])
rates, betas = xp.linspace(0.3, 0, 1000, dtype="f4"), xp.ones(1000, "f4")
state, applied = ops.weighted_updates(data, order, rates, betas, state, ops.UpdateRule(sweeps=2))

log_likelihood = BernoulliRBM.from_parameters(*parameters).score(data)
print(f"log-likelihood {log_likelihood:.2f}")
assert applied.all() and log_likelihood > -22
