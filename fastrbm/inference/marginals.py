"""The free energy of rows with missing cells, which are summed out."""

import math

import torch
from torch import Tensor

from fastrbm.inference.enumeration import bits_of
from fastrbm.inference.imputation import Filler
from fastrbm.inference.likelihood import free_energy
from fastrbm.inference.sampling import Sampler

MOST_EXACT_UNITS = 14
# Past that, each row's missing cells are proposed from so many hidden states of so many chains.
PROPOSALS, _CHAINS = 64, 8
_VALUES_AT_ONCE = 2**22


def _enumerated(rows: Tensor, sampler: Sampler) -> Tensor:
    parameters, device = sampler.parameters.to(torch.float64), rows.device
    count = len(parameters.hidden_bias)
    known, missing = rows.nan_to_num().double(), rows.isnan().double()
    fields, total = parameters.hidden_sums(known), torch.full_like(known[:, 0], -math.inf)
    for numbers in torch.arange(2**count, device=device).split(max(_VALUES_AT_ONCE // max(rows.shape), 1)):
        hidden = bits_of(numbers, count).double()
        terms = fields @ hidden.T + missing @ sampler.units.log_normaliser(parameters.visible_sums(hidden)).T
        total = total.logaddexp(terms.logsumexp(1))
    return -(total + known @ parameters.visible_bias)


def _weighed(rows: Tensor, hidden: Tensor, sampler: Sampler) -> Tensor:
    """Importance sampling: `hidden` is (rows, proposals, units), and the proposal is their mixture of p(v | h)."""
    missing, proposals = rows.isnan()[:, None], hidden.shape[1]
    sums = sampler.parameters.visible_sums(hidden.flatten(0, 1).float())
    normalisers = (sampler.units.log_normaliser(sums).unflatten(0, (-1, proposals)) * missing).sum(2)
    drawn = sampler.units.draw(sums.clone(), sampler).unflatten(0, (-1, proposals)) * missing
    of_proposal = (drawn @ sums.unflatten(0, (-1, proposals)).mT - normalisers[:, None]).logsumexp(2)
    of_model = -free_energy((rows.nan_to_num()[:, None] + drawn).flatten(0, 1), sampler.parameters)
    return -(of_model.view_as(of_proposal) - of_proposal).logsumexp(1)  # the two means' divisors cancel


def marginal_free_energy(rows: Tensor, filler: Filler) -> Tensor:
    """Exact for a small hidden layer. Otherwise exp(-F) is estimated without bias."""
    sampler = filler.sampler
    if len(sampler.parameters.hidden_bias) <= MOST_EXACT_UNITS:
        return _enumerated(rows, sampler)
    looks = [states.hidden.unflatten(0, (_CHAINS, -1)) for states in filler.states(rows, _CHAINS)]
    hidden = torch.cat(looks[:: -max(len(looks) * _CHAINS // PROPOSALS, 1)])[:PROPOSALS].transpose(0, 1)
    at_once = max(_VALUES_AT_ONCE // (PROPOSALS * max(sampler.parameters.weight.shape)), 1)
    parts = zip(rows.float().split(at_once), hidden.split(at_once), strict=True)
    return torch.cat([_weighed(*part, sampler) for part in parts])
