"""The operations as plain equations in PyTorch, never tuned. Every route is checked against them."""

from fastrbm_kernels.reference.adaptive import adaptive_passes, adaptive_steps
from fastrbm_kernels.reference.gibbs import gibbs_sweeps
from fastrbm_kernels.reference.jumps import mode_jumps
from fastrbm_kernels.reference.weighted import weighted_updates

__all__ = ["adaptive_passes", "adaptive_steps", "gibbs_sweeps", "mode_jumps", "weighted_updates"]
