"""The PyTorch reference backend, and the torch helpers that the CUDA backend shares with it."""
