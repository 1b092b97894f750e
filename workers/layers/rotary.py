"""The cos and sin of rotary position embeddings (RoPE), with linear, llama3 and YaRN scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from engine_wire.model.spec import Rope
from workers.backends.kernels import HostFloats


class Rotary:
    def __init__(self, rope: Rope, head_size: int) -> None:
        frequencies = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
        if rope.kind == "linear":
            frequencies /= rope.factor
        elif rope.kind == "llama3":
            turns = rope.original_context_len * frequencies / (2 * np.pi)
            frequencies *= np.interp(turns, [rope.few_turns, rope.many_turns], [1 / rope.factor, 1])
        elif rope.kind == "yarn":
            frequencies *= np.interp(np.arange(head_size // 2), _yarn_ramp(rope, head_size), [1, 1 / rope.factor])
        self.frequencies = frequencies.astype(np.float32)
        self.amplitude = rope.amplitude

    def cos_sin(self, positions: NDArray[np.int64]) -> tuple[HostFloats, HostFloats]:
        # The product is rounded to float32, as it was when the model was trained.
        angles = (positions.astype(np.float32)[:, None] * self.frequencies).astype(np.float64)
        cos, sin = self.amplitude * np.cos(angles), self.amplitude * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


def _yarn_ramp(rope: Rope, head_size: int) -> tuple[float, float]:
    """Return the frequency indices at which the scaling begins and is complete."""
    start, stop = (
        head_size / 2 * math.log(rope.original_context_len / (2 * math.pi * turns), rope.theta)
        for turns in (rope.many_turns, rope.few_turns)
    )
    if rope.rounds_ramp:
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, head_size - 1)
    return start, max(stop, start + 0.001)
