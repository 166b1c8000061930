"""Where the CUDA kernels' own tests run: on the GPU if there is one, and else emulated, on a CPU posing as an H100."""

from dataclasses import replace

import pytest
from route_support import SMALL_CARD, Place, place_of

from cuda_emulator import CARDS
from fastrbm_kernels.job import Job
from fastrbm_kernels.route import Operation
from fastrbm_kernels.routes.cuda import CudaRoute

ROUTE = CudaRoute()


def place_within(request: pytest.FixtureRequest, multiprocessors: int = 1024, shared_memory: int = 2**20) -> Place:
    """The card, cut down to these limits, so that small models get the layouts of large ones."""
    place = place_of(ROUTE, request)
    card = CARDS[90] if place.card is SMALL_CARD else place.card
    limits = {"multiprocessors": multiprocessors, "shared_memory": shared_memory}
    return place._replace(card=replace(card, **{name: min(limits[name], getattr(card, name)) for name in limits}))


def prepared(job: Job, variant: str) -> Operation:
    """A small card may skip a job. The emulator, which poses as a large one, may not."""
    is_served = ROUTE.refuses(job) is None and variant in ROUTE.variants(job)
    if job.card.name and not is_served:
        pytest.skip("does not fit this card")
    assert is_served
    return ROUTE.prepare(job, variant)
