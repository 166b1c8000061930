"""Gibbs sweeps with W in shared memory and the chains as bits: the launcher of resident.cu."""

import torch
from torch import Tensor

from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import ResidentLayout
from fastrbm_kernels.routes.cuda.loader import ELEMENTS, Arguments, Kernel
from fastrbm_kernels.state import Parameters


class ResidentSweeps:
    """`gibbs_sweeps` from bool visible states, with no tempering or clamp. The weight may have any strides."""

    def __init__(self, layout: ResidentLayout, *, visible: int, hidden: int, hidden_type: torch.dtype) -> None:
        constants = (("VISIBLE", visible), ("HIDDEN", hidden), ("HIDDEN_STATE", ELEMENTS[hidden_type]))
        self.kernel = Kernel("resident", layout.threads, constants, cooperative=True)
        self.layout = layout
        self.blocks = layout.teams * layout.members
        self.shared_bytes = layout.shared_bytes

    def __call__(
        self,
        visible: Tensor,
        hidden: Tensor,
        parameters: Parameters,
        rng: Tensor,
        sweeps: int,
        tempering: None = None,
        clamped: None = None,
        first_chain: int = 0,
    ) -> Tensor:
        weight, visible_bias, hidden_bias = parameters
        arguments: Arguments = (
            visible,
            hidden,
            visible.shape[0],
            weight,
            *weight.stride(),
            visible_bias,
            hidden_bias,
            rng,
            sweeps,
            first_chain,
            self.layout.members,
            self.layout.crews,
            loader.scratch(self.layout.scratch_bytes, like=rng),
        )
        loader.launch(self.kernel, self.blocks, self.shared_bytes, arguments)
        return rng.new_empty(0, dtype=torch.float64)
