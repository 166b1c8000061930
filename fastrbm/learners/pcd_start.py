"""Where the weights of an RBM with persistent chains start."""

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from fastrbm.learners.learner import Run, random_weight

MOST_AXES = 32
# In a shorter fit the units stay near the axes, and few of them vary, which makes poor features.
FEWEST_UPDATES = 1000


def _principal_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """(up to count, columns), of unit length."""
    _, lengths, axes = randomized_svd(rows - rows.mean(0), count, n_iter=3, random_state=0)
    return axes[lengths**2 > 1e-6 * len(rows)]


def starting_weight(run: Run, from_data: bool) -> Tensor:
    """From random weights, units copy the data's biggest contrasts, and a small cluster may get none of them."""
    visible, hidden = run.data.visible, run.data.hidden
    # A few units that start alike all chase the data's first principal component, so they start further apart.
    deviation = min(max(1 / (visible**0.5 + hidden**0.5), 3 / hidden), 4 / visible**0.5, 0.15)
    weight = random_weight(run, deviation)
    if from_data and (run.data.planned_steps(run.timeline) or FEWEST_UPDATES) >= FEWEST_UPDATES:
        rows = run.data.probe(run.timeline)[0].cpu().double().numpy()
        rows[:, run.data.units.squares] = 0
        axes = run.data.ranks.gather(_principal_axes(rows, min(hidden, MOST_AXES)))[0]
        weight[:, : len(axes)] = torch.from_numpy(axes.T).to(weight)
    return run.data.units.centred(weight)
