"""Fault injection in a rank: hangs, crashes, NaN and delays in front of the model's layers."""

import contextlib
import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine_wire.faults.injection import InjectedError, PlannedFault
from workers.backends.kernels import Tensor
from workers.collectives import Collectives


@dataclass(frozen=True)
class _FaultyLayer:
    layer: Any
    trigger: Callable[[Tensor], None]

    def forward(self, x: Tensor, *arguments: Any) -> Any:
        self.trigger(x)
        return self.layer.forward(x, *arguments)


@contextlib.contextmanager
def injected(
    faults: Sequence[PlannedFault], layers: list[Any], lengths: Sequence[int], collectives: Collectives
) -> Iterator[None]:
    """Put the faults in front of a model's middle layer for one step, and a delay in front of every layer.

    `lengths` is each row's number of tokens.
    """
    healthy = list(layers)
    for planned in faults:
        trigger = functools.partial(_trigger_fault, planned, lengths, collectives)
        for index in range(len(layers)) if planned.fault.kind == "slow" else [len(layers) // 2]:
            layers[index] = _FaultyLayer(layers[index], trigger)
    try:
        yield
    finally:
        layers[:] = healthy


def _trigger_fault(planned: PlannedFault, lengths: Sequence[int], collectives: Collectives, x: Tensor) -> None:
    match planned.fault.kind:
        case "hang":
            while True:
                time.sleep(3600)
        case "spin":
            sum(itertools.repeat(0))  # a loop in C, which never lets go of the GIL
        case "crash":
            ctypes.string_at(0)
        case "raise":
            raise InjectedError
        case "nan":
            edges = [0, *itertools.accumulate(lengths)]
            for index in planned.rows:
                x[edges[index] : edges[index + 1]] = float("nan")
        case "skip_collective":
            vars(collectives)["all_reduce"] = functools.partial(_skip_once, collectives)
        case "slow":
            time.sleep(planned.fault.seconds or 0)


def _skip_once(collectives: Collectives, x: Tensor) -> Tensor:
    del vars(collectives)["all_reduce"]
    return x
