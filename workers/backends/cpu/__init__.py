"""The CPU backend: Numba kernels on NumPy arrays, with float32 activations.

The kernels are batch invariant: the order of additions for an output element depends only on the model and on the
token's position.
"""
