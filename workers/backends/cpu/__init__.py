"""CPU kernels: Python compiled by Numba, on NumPy arrays. Activations are float32.

One rule makes a sequence's logits independent of its batch: the order of additions for an output
element depends only on the model and on the token's position.
"""
