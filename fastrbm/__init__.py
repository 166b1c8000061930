"""Restricted Boltzmann Machines on fused GPU kernels."""

__version__ = "0.1.0"
