"""The jumps of reference/jumps.py as one graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrbm_kernels import reference
from fastrbm_kernels.calls import JumpsCall
from fastrbm_kernels.reference.random import PhiloxStream
from fastrbm_kernels.routes.graph.noise import Thresholds
from fastrbm_kernels.routes.graph.operands import padded_width
from fastrbm_kernels.routes.graph.tools import Tools
from fastrbm_kernels.state import Given


class _DeviceStream(PhiloxStream):
    """Its draw number never comes to the host."""

    def __init__(self, thresholds: Thresholds, rng: Tensor, first_chain: int) -> None:
        self.thresholds, self.rng, self.first_chain = thresholds, rng, first_chain

    def uniforms(self, chains: int, units: int) -> Tensor:
        numbers = torch.arange(self.first_chain, self.first_chain + chains, device=self.rng.device)
        no_bias = self.rng.new_zeros(padded_width(units), dtype=torch.float32)
        logits = self.thresholds(self.rng[0], self.rng[1:], numbers, no_bias)[0, :, :units]
        self.rng[1:].add_(1)
        return logits.sigmoid()

    def close(self) -> None:
        pass


class ModeJumps:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools

    def _on_copies(
        self, call: JumpsCall, hidden: Tensor, anchors: Tensor, rng: Tensor, *given: Tensor
    ) -> tuple[Tensor, ...]:
        own = call._replace(
            hidden=hidden.clone(), anchors=anchors, rng=rng.clone(), given=Given._make(given) if given else None
        )
        stream_type = partial(_DeviceStream, self.tools.thresholds)
        return own.hidden, own.rng, reference.for_job(self.tools.job)(*own, stream_type=stream_type)

    def __call__(self, *arguments: Any) -> Tensor:
        call = JumpsCall(*arguments)
        hidden, rng, accepted = self.tools.run(
            partial(self._on_copies, call),
            [call.hidden, call.anchors, call.rng, *(call.given or ())],
            fixed=call.parameters,
            settings=(call.scouts, call.first_chain),
            products=self.tools.job.products,
        )
        call.hidden.copy_(hidden)
        call.rng.copy_(rng)
        return accepted
