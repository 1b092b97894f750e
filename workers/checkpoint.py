"""Reading one rank's slices of a safetensors checkpoint."""

import json
import mmap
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
_STORED_DTYPES = {"BF16": NUMPY_DTYPES["bfloat16"], "F16": NUMPY_DTYPES["float16"], "F32": NUMPY_DTYPES["float32"]}


class CheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Weight:
    """Part of a tensor. It is read on demand, since a rank may find it already packed, and may come as a view."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class _Stored:
    dtype: str
    shape: list[int]
    data: memoryview


class Checkpoint:
    def __init__(self, files: Sequence[str], dtype: DType, on_read: Callable[[], None]) -> None:
        self._files = files
        self._dtype = NUMPY_DTYPES[dtype]
        self._on_read = on_read
        self._tensors: dict[str, _Stored] = {}

    def weight(self, name: str, shape: tuple[int, ...], *parts: range) -> Weight:
        """The tensor must have `shape`; `parts` select along its first dimensions."""
        ranges = [*parts, *map(range, shape[len(parts) :])]

        def read() -> NDArray[Any]:
            tensor = self._find(name)
            if tuple(tensor.shape) != shape:
                raise CheckpointError(f"{name} has shape {tensor.shape}, but config.json implies {list(shape)}")
            if tensor.dtype not in _STORED_DTYPES:
                raise CheckpointError(f"{name} is stored as {tensor.dtype}; only BF16, F16 and F32 are supported")
            whole = np.frombuffer(tensor.data, _STORED_DTYPES[tensor.dtype]).reshape(shape)
            values = whole[tuple(slice(each.start, each.stop) for each in ranges)]
            self._on_read()
            return values.astype(self._dtype, copy=False)

        return Weight(tuple(map(len, ranges)), read)

    def _find(self, name: str) -> _Stored:
        if not self._tensors:
            for path in self._files:
                self._tensors |= _map_file(path)
        if name not in self._tensors:
            raise CheckpointError(f"the checkpoint has no tensor named {name}")
        return self._tensors[name]


def _map_file(path: str) -> dict[str, _Stored]:
    """safetensors checks the file. Its own reads would copy each tensor, on one thread."""
    try:
        with safe_open(path, framework="numpy") as checked, open(path, "rb") as file:
            names = checked.keys()
            contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path} ({error}); fetch it again") from None
    data_start = 8 + int.from_bytes(contents[:8], "little")
    header, data = json.loads(bytes(contents[8:data_start])), contents[data_start:]
    return {
        name: _Stored(header[name]["dtype"], header[name]["shape"], data[slice(*header[name]["data_offsets"])])
        for name in names
    }
