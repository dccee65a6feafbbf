"""The CPU backend: Numba kernels on blocks in host memory."""
