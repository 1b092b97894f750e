"""Collectives between ranks. Each is numbered, and shows in the rank's progress slot while it lasts."""

from collections.abc import Sequence
from typing import Protocol

from engine_wire.faults.progress import Collective
from workers.backends.kernels import Tensor


class Transport(Protocol):
    """It writes the slot. On CPU a sum adds in rank order, so that it does not depend on the tensor's size."""

    def reduce(self, x: Tensor, kind: Collective) -> None: ...

    def all_gather(self, x: Tensor, columns: Sequence[range]) -> Tensor: ...


class Collectives:
    def __init__(self, transport: Transport | None) -> None:
        """A rank that is alone has no transport."""
        self._transport = transport

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum [tokens, features] over the ranks, in place."""
        if self._transport:
            self._transport.reduce(x, Collective.ALL_REDUCE)
        return x

    def all_max(self, x: Tensor) -> Tensor:
        """The same, for the largest of each element."""
        if self._transport:
            self._transport.reduce(x, Collective.ALL_MAX)
        return x

    def all_gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Join the ranks' tensors side by side. Rank r holds columns[r] of the result.

        That may be shared with the other ranks, so it is only to be read, and only until the next collective.
        """
        return self._transport.all_gather(x, columns) if self._transport else x
