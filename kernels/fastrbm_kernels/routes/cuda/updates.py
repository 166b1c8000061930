"""Training of the Bernoulli RBM with W in the registers of the whole card: the launchers of updates.cu."""

import torch
from torch import Tensor

from fastrbm_kernels.job import Job
from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import ResidentLayout
from fastrbm_kernels.routes.cuda.resident import ResidentSweeps
from fastrbm_kernels.routes.cuda.tiling import COUNTER_BYTES, MESSAGE_BYTES, Tiling, split_batches
from fastrbm_kernels.state import Parameters, UpdateRule, WeightedState

_TILE_MESSAGES = 8


def _scratch_bytes(tiling: Tiling) -> int:
    """`Scratch` in updates.cu, which asserts this size."""
    visible, hidden = tiling.visible, tiling.hidden
    total = tiling.weight_bytes + 3 * tiling.activation_bytes(visible) + 2 * tiling.activation_bytes(hidden)
    total += hidden.parts * tiling.vector_bytes(visible) + visible.parts * tiling.vector_bytes(hidden)
    total += tiling.row_tiles * (visible.tiles + hidden.tiles) * _TILE_MESSAGES * MESSAGE_BYTES
    return total + COUNTER_BYTES + 2 * MESSAGE_BYTES


class TiledUpdates:
    """`weighted_updates` of bool chains, in one launch."""

    def __init__(self, job: Job, tiling: Tiling) -> None:
        self.most_rows = job.rows
        self.most_chains = job.chains
        self.blocks = tiling.blocks
        self.shared_bytes = tiling.shared_bytes
        self.scratch_bytes = _scratch_bytes(tiling)
        self.kernel = tiling.kernel(
            "updates", operand=torch.float16, data=job.visible_type, scratch_bytes=self.scratch_bytes
        )

    def __call__(
        self,
        data: Tensor,
        order: Tensor,
        rates: Tensor,
        betas: Tensor,
        state: WeightedState,
        rule: UpdateRule,
        first_chain: int = 0,
        all_reduce: None = None,
    ) -> Tensor:
        updates, chains = rates.shape[0], state.chains.shape[0]
        if chains > self.most_chains:
            raise ValueError(f"This operation was prepared for at most {self.most_chains} chains.")
        applied = state.chains.new_empty(updates)
        arguments = (
            data,
            data.shape[0],
            order,
            rates,
            betas,
            updates,
            *state,
            chains,
            first_chain,
            rule.sweeps,
            float(rule.l1),
            float(rule.l2),
            int(rule.centered),
            int(rule.sampled_hidden),
            applied,
            *split_batches(order.shape[0], updates, self.most_rows),
            loader.scratch(self.scratch_bytes, like=applied),
        )
        loader.launch(self.kernel, self.blocks, self.shared_bytes, arguments)
        return applied


class SweptUpdates:
    """`weighted_updates` for many sweeps of many chains. resident.cu makes all but the last sweep of each update."""

    def __init__(self, job: Job, tiling: Tiling, layout: ResidentLayout) -> None:
        # The hidden states are what persists, so the sampler sees the model with its layers swapped.
        self.sweeps = ResidentSweeps(layout, visible=job.hidden, hidden=job.visible, hidden_type=torch.bool)
        self.updates = TiledUpdates(job, tiling)

    def __call__(
        self,
        data: Tensor,
        order: Tensor,
        rates: Tensor,
        betas: Tensor,
        state: WeightedState,
        rule: UpdateRule,
        first_chain: int = 0,
        all_reduce: None = None,
    ) -> Tensor:
        if rule.sweeps == 1:
            return self.updates(data, order, rates, betas, state, rule, first_chain)
        swapped = Parameters(state.weight.T, visible_bias=state.hidden_bias, hidden_bias=state.visible_bias)
        visible = state.chains.new_empty((state.chains.shape[0], state.weight.shape[0]))
        last_sweep = rule._replace(sweeps=1)
        applied = []
        for batch, rate, beta in zip(order.tensor_split(len(rates)), rates.split(1), betas.split(1), strict=True):
            self.sweeps(state.chains, visible, swapped, state.rng, rule.sweeps - 1, first_chain=first_chain)
            applied.append(self.updates(data, batch, rate, beta, state, last_sweep, first_chain))
        return torch.cat(applied)
