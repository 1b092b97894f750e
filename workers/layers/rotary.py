"""The angles of the rotary position embedding."""

import numpy as np
from numpy.typing import NDArray

from engine_wire.model_spec import Rope
from workers.kernels import HostFloats


class Rotary:
    def __init__(self, rope: Rope, head_size: int) -> None:
        frequencies = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
        if rope.kind == "linear":
            frequencies /= rope.factor
        elif rope.kind == "llama3":
            turns = rope.original_context_len * frequencies / (2 * np.pi)
            kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
            frequencies *= kept + (1 - kept) / rope.factor
        self.frequencies = frequencies.astype(np.float32)

    def cos_sin(self, positions: NDArray[np.int64]) -> tuple[HostFloats, HostFloats]:
        # The product is rounded to float32, as it was when the model was trained.
        angles = (positions.astype(np.float32)[:, None] * self.frequencies).astype(np.float64)
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
