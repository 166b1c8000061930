"""Takes back the part of some updates that overshot along the likelihood's stiffest directions.

A mode's log mass is a sum over all the weights, so a rate that suits the rest of the model moves it by tens of nats
at a time. A fit ends that by settling. A stream has no end, so each few updates are held to a Newton step instead.
"""

import torch
from torch import Tensor

from fastrbm.inference.products import hidden_sums
from fastrbm_kernels.state import Parameters
from fastrbm_kernels.units import BERNOULLI, StochasticUnits

# However stiff a direction is, the updates move along it by at most this share of a Newton step.
NEWTON_SHARE = 0.4
# No rate is above this over the largest curvature, or the updates leave the range in which they can be taken back.
MOST_OVERSHOOT = 15.0


class Damper:
    """Made before some updates. Nothing here waits for the device.

    The curvature is the covariance of some rows' centred statistics. It has their rank, so one small system serves.
    """

    def __init__(self, parameters: Parameters, rows: Tensor, units: StochasticUnits = BERNOULLI) -> None:
        if units.squares.stop:  # they have no weights, and their precisions are not stiff
            rows = rows.clone()
            rows[:, units.squares].zero_()
        self.before, self.rows = Parameters._make(tensor.clone() for tensor in parameters), rows
        self.hidden = BERNOULLI.mean(hidden_sums(rows, parameters))
        self.means = rows.mean(0), self.hidden.mean(0)
        self.centred = v, h = rows - self.means[0], self.hidden - self.means[1]
        self.products = (v @ v.T + 1) * (h @ h.T + 1)
        self.products -= self.products.mean(0)
        self.products -= self.products.mean(1, keepdim=True)
        self.total_rate = rows.new_zeros(())
        # The diagonal is mostly each row's own noise.
        curvature = torch.linalg.vector_norm(self.products.tril(-1)) * 2**0.5 / len(rows)
        self.highest_rate = MOST_OVERSHOOT / curvature

    def limit(self, rates: Tensor) -> None:
        """Takes note of the coming updates' rates, and lowers any that are too high, in place."""
        self.total_rate += rates.clamp_(max=self.highest_rate).sum()

    def damp(self, parameters: Parameters) -> None:
        """Once, and in place."""
        rows, (v, h), (visible_mean, hidden_mean) = self.rows, self.centred, self.means
        undoing = Parameters._make(old.sub_(new) for old, new in zip(self.before, parameters, strict=True))
        # To first order, how much the updates lowered each row's free energy.
        gains = -(hidden_sums(rows, undoing) * self.hidden).sum(1) - rows @ undoing.visible_bias
        self.products.diagonal().add_(NEWTON_SHARE * len(rows) / self.total_rate)
        amounts = torch.linalg.solve_ex(self.products, gains - gains.mean()).result

        parameters.weight.addmm_((v * amounts[:, None]).T, h, alpha=-1)
        parameters.visible_bias.sub_(amounts * (1 - h @ hidden_mean) @ v)
        parameters.hidden_bias.sub_(amounts * (1 - v @ visible_mean) @ h)
