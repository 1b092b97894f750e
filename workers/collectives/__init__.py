"""Collectives between ranks. Each is numbered, and shows in the rank's progress slot while it lasts."""

from collections.abc import Sequence
from typing import Protocol

from engine_wire.progress import Collective, Slot
from workers.kernels import Tensor


class Transport(Protocol):
    """On CPU, a sum adds in rank order, so that it does not depend on the tensor's size."""

    def all_reduce(self, x: Tensor, number: int) -> None: ...

    def all_gather(self, x: Tensor, columns: Sequence[range], number: int) -> Tensor: ...


class Collectives:
    def __init__(self, transport: Transport | None, slot: Slot) -> None:
        """A rank that is alone has no transport."""
        self._transport = transport
        self._slot = slot

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum [tokens, features] over the ranks, in place."""
        if self._transport:
            tokens, features = x.shape
            self._transport.all_reduce(x, self._slot.enter(Collective.ALL_REDUCE, tokens * features))
            self._slot.leave()
        return x

    def all_gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Join the ranks' tensors side by side. Rank r holds columns[r] of the result."""
        if self._transport:
            number = self._slot.enter(Collective.ALL_GATHER, len(x) * columns[-1].stop)
            x = self._transport.all_gather(x, columns, number)
            self._slot.leave()
        return x
