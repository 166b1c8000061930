"""Adaptive steps on JAX arrays. They are immutable, so the new state is the one that comes back."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

from fastrbm import ReluRBM, ops

data, key = jnp.asarray(load_digits().data / 16), jax.random.key(0)
scale = float(data.var(0).mean()) ** -0.5
mean = data.mean(0) * scale
state = ops.adaptive_state((jax.random.normal(key, (64, 32)) / 14, mean, jnp.zeros(32)), mean, scale=scale)

for epoch in range(10):
    order = jax.random.permutation(jax.random.fold_in(key, epoch), len(data))
    state, log = ops.adaptive_steps(data, order, jnp.ones(28), state)  # 28 steps in one call

model = ReluRBM.from_parameters(*ops.plain_parameters(state))
print(f"error {-model.score(data):.4f}")
assert isinstance(model.transform(data), jax.Array) and -model.score(data) < 0.005
