"""CPU graphs: capture a function's kernel calls and replay them without Python, like CUDA graphs.

During capture the thread pool records each job: its code, task count and arguments, with arrays by address. Replay runs
those jobs in order. So the function must do all its work in jobs, on its inputs and on persistent or workspace arrays.
It may branch on shapes, but not on contents.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workers.backends.cpu import exchange
from workers.backends.cpu.jit import Array, Ints, address_of, at, fetch, kernel
from workers.backends.cpu.threads import (
    FAULT,
    FIRST_JOB,
    GRAPH,
    GRAPH_CAPACITY,
    GRAPH_LENGTH,
    JOB_ARGUMENTS,
    JOB_FUNCTION,
    JOB_LENGTH,
    JOB_TASKS,
    run_job,
)

_MAX_KEPT_BYTES = 2**25  # for all graphs of a function
_MAX_WORDS = 2**21  # a layer takes about a thousand
_LEAD_BYTES = 1024

_Shapes = tuple[tuple[int, ...], ...]


class _ArrayRef(NamedTuple):
    """An array's address. It holds no reference, so all graphs can share the same workspace memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self) -> Array:
        copy = np.empty(self.shape, self.dtype)
        ctypes.memmove(copy.ctypes.data, self.address, copy.nbytes)
        return copy


class _Graph(NamedTuple):
    words: Ints
    inputs: Sequence[Array]
    output: _ArrayRef

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in (self.words, *self.inputs))


class CpuGraphs:
    """Wraps a function with an LRU cache of graphs, keyed by the shapes of its arguments.

    Everything that varies between calls must be in array arguments, which may be nested in tuples. A call may overwrite
    those, and any workspace array. The result must be one of these, and contiguous.
    """

    def __init__(self, pool: Ints, function: Callable[..., Array]) -> None:
        self._pool = pool
        self._function = function
        self._graphs: OrderedDict[_Shapes, _Graph] = OrderedDict()
        self._kept_bytes = 0

    def __call__(self, *arguments: object) -> Array:
        inputs = list(_arrays_in(arguments))
        shapes = tuple(each.shape for each in inputs)
        if (graph := self._graphs.get(shapes)) is None:
            words, output = self._capture(arguments)
            if words is not None:
                self._keep(shapes, _Graph(words, inputs, _ArrayRef(output.ctypes.data, output.shape, output.dtype)))
            return output
        self._graphs.move_to_end(shapes)
        for captured, new in zip(graph.inputs, inputs, strict=True):
            captured[:] = new
        replay(self._pool, graph.words)
        exchange.check(self._pool)
        return graph.output.read()

    def _keep(self, shapes: _Shapes, graph: _Graph) -> None:
        if graph.num_bytes <= _MAX_KEPT_BYTES // 4:  # a larger step gains little, and would evict the rest
            self._graphs[shapes] = graph
            self._kept_bytes += graph.num_bytes
        while self._kept_bytes > _MAX_KEPT_BYTES:
            self._kept_bytes -= self._graphs.popitem(last=False)[1].num_bytes

    def _capture(self, arguments: tuple[object, ...]) -> tuple[Ints | None, Array]:
        words = np.empty(_MAX_WORDS, np.int64)
        words[GRAPH_LENGTH], words[GRAPH_CAPACITY] = FIRST_JOB, len(words)
        self._pool[GRAPH] = words.ctypes.data
        try:
            output = self._function(*arguments)
        finally:
            self._pool[GRAPH] = 0
        return words[: words[GRAPH_LENGTH]].copy() if words[GRAPH_LENGTH] <= len(words) else None, output


def _arrays_in(values: tuple[object, ...]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, tuple):
            yield from _arrays_in(value)


@kernel
def replay(pool: Ints, words: Ints) -> None:
    start = FIRST_JOB
    while start < len(words) and not pool[FAULT]:
        job = at(words, start)
        fetch(address_of(job) + _LEAD_BYTES, 8 * job[JOB_LENGTH])
        run_job(pool, job[JOB_TASKS], job[JOB_FUNCTION], address_of(job) + 8 * JOB_ARGUMENTS)
        start += job[JOB_LENGTH]
