"""The engine's real core, driven from a seed against a model of the ranks that knows what every KV slot holds.

To see one seed fail again:  python -m benchmarks.simulate --seed N
"""
