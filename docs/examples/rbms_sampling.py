"""A model of the rbms library, sampled by fastrbm's kernel straight from its own tensors."""

import typing

import torch
import typing_extensions

from fastrbm import interop, ops

if not hasattr(typing, "override"):  # rbms expects Python 3.12
    typing.override = typing_extensions.override
from rbms.bernoulli_bernoulli.classes import BBRBM  # noqa: E402

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = BBRBM(*(torch.randn(shape, device=device) / 2 for shape in [(30, 12), (30,), (12,)]))

chains = model.init_chains(4000)
parameters = (model.weight_matrix, model.vbias, model.hbias)
ops.gibbs_sweeps(chains["visible"], chains["hidden"], parameters, ops.random_state(0, device), sweeps=50)

theirs = model.sample_state(chains=model.init_chains(4000), n_steps=50)["visible"]
difference = float((chains["visible"].mean(0) - theirs.mean(0)).abs().max())
print(
    f"largest difference in a unit's mean {difference:.3f}; log Z {interop.from_rbms(model).log_partition().value:.3f}"
)
assert difference < 0.05
