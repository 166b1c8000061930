"""The operations in plain PyTorch: the CPU path, and in float64 the oracle for the kernels."""
