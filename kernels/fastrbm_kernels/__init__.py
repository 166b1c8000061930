"""Triton and CUDA kernels behind fastrbm.ops, each with a plain-PyTorch twin in `reference`."""
