"""Your own optimiser and loop, with the persistent chains on fastrbm's kernels."""

import torch
from sklearn.datasets import load_digits

from fastrbm.nn import BernoulliRBM

device = "cuda" if torch.cuda.is_available() else "cpu"
data = torch.tensor(load_digits().data > 7, device=device)
torch.manual_seed(0)

rbm = BernoulliRBM(n_visible=64, n_hidden=16, n_chains=128, gibbs_steps=2).to(device)
optimiser = torch.optim.RMSprop(rbm.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, total_iters=60)
for _ in range(60):
    for batch in data[torch.randperm(len(data))].split(128):
        optimiser.zero_grad()
        rbm.loss(batch).backward()
        optimiser.step()
    schedule.step()

log_likelihood = rbm.to_estimator().score(data)
print(f"log-likelihood {log_likelihood:.2f}")
assert log_likelihood > -22  # independent pixels give -25.1
