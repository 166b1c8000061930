"""Cuts a Bernoulli RBM's updates into launches, at each place where something else must happen.

Those places depend only on an update's number, so a result does not depend on how a run is interrupted.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastrbm.data.timeline import Timeline
from fastrbm.learners import averaging, collapse
from fastrbm.learners.pcd_schedules import PcdSchedules

# Updates between jumps: usually, where they are damped, and while they settle. Only the first kind sends scouts.
JUMP_EVERY = 16
DAMP_EVERY = 4
SETTLING_JUMP_EVERY = 2


class Launch(NamedTuple):
    """Some consecutive updates, with what comes before and after them."""

    places: slice  # in the segment
    first_step: int  # in the whole training
    settling: bool
    jump_before: bool
    damp_after: bool
    average_after: float  # the share of the average that the parameters then take
    guard_after: bool


def launches(settings: PcdSchedules, timeline: Timeline, fractions: np.ndarray, steps_done: int) -> Iterator[Launch]:
    """For a segment that starts after `steps_done` updates, with the fraction of training done at each of its own."""
    end = steps_done + len(fractions)
    steps = np.arange(steps_done, end)
    settles_from = end - int(settings.settling(fractions).sum())

    looks = {}
    if settings.averages_parameters:
        looks = dict(averaging.stretches(steps_done, settles_from, timeline.first_step, timeline.last_step))
    jumps, damps = set(), settings.damps(timeline)
    if settings.chains_jump:
        usually = DAMP_EVERY if damps else JUMP_EVERY
        jumps = set(steps[steps % np.where(steps < settles_from, usually, SETTLING_JUMP_EVERY) == 0].tolist())
    guards = set()
    if settings.guards_against_collapse:
        guards = collapse.checks_between(steps_done, end)
        if end == timeline.last_step and not timeline.open_ended:
            guards.add(end)
    exchanges = steps.tolist() if settings.n_temperatures > 1 else []

    for first, stop in pairwise(sorted({steps_done, end, *looks, *jumps, *guards, *exchanges})):
        yield Launch(
            places=slice(first - steps_done, stop - steps_done),
            first_step=first,
            settling=first >= settles_from,
            jump_before=first in jumps,
            damp_after=damps and (stop % DAMP_EVERY == 0 or stop == timeline.last_step),
            average_after=looks.get(stop, 0.0),
            guard_after=stop in guards,
        )
