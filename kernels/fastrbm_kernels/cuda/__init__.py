"""CUDA C++ kernels that keep W on the chip. CuPy is imported at the first launch, not here."""
