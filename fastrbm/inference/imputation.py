"""Chains that keep a row's known cells and draw its missing ones, by Gibbs sweeps and jumps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm.inference.products import hidden_sums, visible_sums
from fastrbm.inference.sampling import Sampler
from fastrbm.inference.sweeps import run_sweeps
from fastrbm_kernels.state import Given
from fastrbm_kernels.units import BERNOULLI

SWEEPS_BETWEEN_JUMPS = 2


class States(NamedTuple):
    visible: Tensor
    hidden: Tensor


class Filler(NamedTuple):
    """Its methods take rows of units, in which NaN is missing."""

    sampler: Sampler
    anchors: Tensor
    sweeps: int

    def _given(self, values: Tensor, known: Tensor) -> Given:
        """Anchors that agree with a chain's known values are proposed from more often."""
        parameters = self.sampler.parameters
        logits = parameters.visible_sums(BERNOULLI.mean(parameters.hidden_sums(self.anchors)))
        agreement = values @ logits.T - known.to(logits.dtype) @ self.sampler.units.log_normaliser(logits).T
        # Halved, since one anchor is surer than its whole mode.
        return Given(values, known, (agreement / 2).log_softmax(1))

    def states(self, rows: Tensor, copies: int) -> Iterator[States]:
        """Of so many chains for each row, one copy after another, from when they have burnt in."""
        sampler, units, parameters = self.sampler, self.sampler.units, self.sampler.parameters
        values = rows.float().repeat(copies, 1)
        known = ~values.isnan()
        given = self._given(values.nan_to_num_(), known)
        visible = units.encode(given.log_chances.exp() @ self.anchors)
        if torch.equal(values, values.round()):  # bool states are faster, but cannot hold probabilities
            visible, values = visible.to(units.state_type), values.to(units.state_type)
        visible = torch.where(known, values, visible)

        chains, rounds = len(visible), -(-self.sweeps // SWEEPS_BETWEEN_JUMPS)
        operation = sampler.choose(parameters, chains, visible.dtype, rounds * SWEEPS_BETWEEN_JUMPS, clamped=True)
        jump = sampler.choose_jumps(chains, self.anchors, rounds, given)
        go_down = sampler.choose_way_down(chains, rounds)
        for index in sampler.rounds(rounds, visible, SWEEPS_BETWEEN_JUMPS):
            hidden = run_sweeps(operation, visible, parameters, sampler.rng, SWEEPS_BETWEEN_JUMPS, clamped=known)[
                0
            ].bool()
            jump(hidden)
            visible = torch.where(known, values, go_down(hidden))
            if index >= rounds // 3:
                yield States(visible, hidden)

    def expected(self, rows: Tensor, statistic: Callable[[States], Tensor]) -> Tensor:
        """Its mean for each row, given the known cells."""
        copies, total, count = min(max(512 // len(rows), 4), 64), 0, 0
        for states in self.states(rows, copies):
            total, count = total + statistic(states), count + 1  # type: ignore[assignment]
        assert isinstance(total, Tensor)
        return total.unflatten(0, (copies, len(rows))).mean(0) / count

    def visible_means(self, states: States) -> Tensor:
        return self.sampler.units.mean(visible_sums(states.hidden.float(), self.sampler.parameters))

    def hidden_means(self, states: States) -> Tensor:
        return BERNOULLI.mean(hidden_sums(states.visible.float(), self.sampler.parameters))

    def drawn(self, rows: Tensor) -> Tensor:
        for states in self.states(rows, copies=1):
            last = states.visible
        return last.float()


def by_completeness(rows: Tensor, whole: Callable[[Tensor], Tensor], holed: Callable[[Tensor], Tensor]) -> Tensor:
    """`whole` of the rows that have all their cells, and `holed` of the others."""
    incomplete = rows.isnan().any(1)
    if not incomplete.any():
        return whole(rows)
    results = whole(rows.nan_to_num())
    results[incomplete] = holed(rows[incomplete]).to(results.dtype)
    return results
