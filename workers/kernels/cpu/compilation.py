"""Compiling every kernel before any rank is forked, so that no step ever waits for the compiler."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from filelock import FileLock
from numba import boolean, float32, float64, from_dtype, int64

from engine_wire.model_spec import DType
from workers.kernels.cpu import attention, exchange, jit, linear, norm, threads
from workers.kernels.cpu.backend import STORAGE

_LOCK_TIMEOUT_S = 120.0
_DAMAGE = (EOFError, pickle.UnpicklingError)  # a file cut short, as by a power failure


def signatures(dtype: DType) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    stored = from_dtype(STORAGE[dtype])
    words, table = int64[::1], int64[:, ::1]
    rows, cube = float32[:, ::1], float32[:, :, ::1]
    inputs = (table, table, words, cube, cube, int64)
    return {
        "threads": (threads.serve, (words, int64)),
        "norm": (norm.add_norm, (words, rows, rows, float32[::1], float64)),
        "linear": (linear.linear, (words, rows, stored[:, :, ::1], rows, cube, boolean)),
        "attention": (attention.attention, (words, rows, stored[:, :, :, ::1], rows, *inputs)),
        "barrier": (exchange.meet, (table, words, words, int64, int64, int64)),
        "all-reduce": (exchange.all_reduce, (table, words, words, words, cube, rows)),
    }


def compile_kernels(dtype: DType, report: Callable[[str], None]) -> None:
    """Load each kernel from the disk cache, or compile it; raise if Numba cannot run here."""
    target, directory = jit.instruction_set(), jit.CACHE_DIRECTORY

    def compile_all(*, announce: bool) -> None:
        kernels = signatures(dtype)
        for number, (name, (kernel, signature)) in enumerate(kernels.items(), 1):
            if announce:
                report(f"Compiling kernels for {target}: {name} ({number} of {len(kernels)})")
            kernel.compile(signature)

    if directory is None:
        compile_all(announce=True)
        return
    marker = directory / f"{dtype}.complete"
    if marker.exists():
        with contextlib.suppress(*_DAMAGE):
            compile_all(announce=False)
            return
    # Two writers at once can cross the entries of Numba's index.
    with FileLock(directory / "lock", _LOCK_TIMEOUT_S):
        try:
            compile_all(announce=not marker.exists())
        except _DAMAGE:
            for path in [*directory.rglob("*.nb[ci]"), *directory.glob("*.complete")]:
                path.unlink()
            compile_all(announce=True)
        marker.touch()
