"""Compute backends: Numba on CPUs, Triton on GPUs, and a PyTorch reference."""
