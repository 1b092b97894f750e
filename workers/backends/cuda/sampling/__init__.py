"""The GPU sampler, in Triton. It matches `SamplerChain`, ties included.

`plain` ends every step's graph. It samples the commonest settings, and saves the other rows' logits for `chains`.
"""
