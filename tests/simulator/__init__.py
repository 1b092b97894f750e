"""The simulator: the real dispatcher and engine core, driven from a seed, on fake ranks that know every KV slot.

To see one seed fail again:  python -m benchmarks.simulate --seed N
"""
