"""Reading one rank's slices of a safetensors checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine_wire.model_spec import DType

NUMPY_DTYPES: dict[DType, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


class CheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Weight:
    """Part of a tensor. It is read on demand, since a rank may find it already packed."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


class Checkpoint:
    def __init__(self, files: Sequence[str], dtype: DType, on_read: Callable[[], None]) -> None:
        self._files = files
        self._dtype = NUMPY_DTYPES[dtype]
        self._on_read = on_read
        self._file_of: dict[str, Any] = {}

    def weight(self, name: str, shape: tuple[int, ...], *parts: range) -> Weight:
        """The tensor must have `shape`; `parts` select along its first dimensions."""
        ranges = [*parts, *map(range, shape[len(parts) :])]

        def read() -> NDArray[Any]:
            tensor = self._find(name)
            if tuple(tensor.get_shape()) != shape:
                raise CheckpointError(f"{name} has shape {tensor.get_shape()}, but config.json implies {list(shape)}")
            if tensor.get_dtype() not in ("BF16", "F16", "F32"):
                raise CheckpointError(f"{name} is stored as {tensor.get_dtype()}; only BF16, F16 and F32 are supported")
            values: NDArray[Any] = tensor[tuple(slice(each.start, each.stop) for each in ranges)]
            self._on_read()
            return values.astype(self._dtype, copy=False)

        return Weight(tuple(map(len, ranges)), read)

    def _find(self, name: str) -> Any:
        if not self._file_of:
            for path in self._files:
                try:
                    file = safe_open(path, framework="numpy")
                except (SafetensorError, OSError) as error:
                    raise CheckpointError(f"cannot read {path} ({error}); fetch it again") from None
                self._file_of.update(dict.fromkeys(file.keys(), file))
        if name not in self._file_of:
            raise CheckpointError(f"the checkpoint has no tensor named {name}")
        return self._file_of[name].get_slice(name)
