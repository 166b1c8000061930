"""Gibbs sweeps with W in shared memory and the chains as bits: the launcher of resident.cu."""

import torch
from torch import Tensor

from fastrbm_kernels.routes.cuda import loader
from fastrbm_kernels.routes.cuda.layouts import ResidentLayout
from fastrbm_kernels.routes.cuda.loader import ELEMENTS, Kernel
from fastrbm_kernels.state import Parameters


def resident_kernel(visible: Tensor, hidden: Tensor, layout: ResidentLayout) -> Kernel:
    constants = (
        ("VISIBLE", visible.shape[1]),
        ("HIDDEN", hidden.shape[1]),
        ("VISIBLE_STATE", ELEMENTS[visible.dtype]),
        ("HIDDEN_STATE", ELEMENTS[hidden.dtype]),
    )
    return Kernel("resident", layout.threads, constants, cooperative=True)


def resident_sweeps(
    visible: Tensor,
    hidden: Tensor,
    parameters: Parameters,
    rng: Tensor,
    sweeps: int,
    first_chain: int,
    layout: ResidentLayout,
) -> None:
    """Draws hidden then visible units `sweeps` times, in place, and advances `rng`. The weight may have any strides."""
    weight, visible_bias, hidden_bias = parameters
    # Cleared for each call, so that calls on other streams and replays of a graph never see old words.
    scratch = torch.zeros(layout.scratch_words, dtype=torch.int32, device=visible.device)
    loader.launch(
        resident_kernel(visible, hidden, layout),
        layout.teams * layout.members,
        layout.shared_bytes,
        (
            *(visible, hidden, len(visible)),
            *(weight, weight.stride(0), weight.stride(1), visible_bias, hidden_bias),
            *(rng, sweeps, first_chain, layout.members, layout.crews, scratch),
        ),
    )
