"""Collectives (all-reduce, all-gather) and their Transport interface. Each call shows in the progress slot."""

from collections.abc import Sequence
from typing import Protocol

from engine_wire.faults.progress import Collective
from workers.backends.kernels import Tensor


class Transport(Protocol):
    """Runs collectives and logs them in the progress slot. CPU sums add in rank order, for batch invariance."""

    def reduce(self, x: Tensor, kind: Collective) -> None: ...

    def all_gather(self, x: Tensor, columns: Sequence[range]) -> Tensor: ...


class Collectives:
    def __init__(self, transport: Transport | None) -> None:
        """`transport` is None at tp 1."""
        self._transport = transport

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum [tokens, features] over the ranks, in place."""
        if self._transport:
            self._transport.reduce(x, Collective.ALL_REDUCE)
        return x

    def all_max(self, x: Tensor) -> Tensor:
        """Take the element-wise maximum over the ranks, in place."""
        if self._transport:
            self._transport.reduce(x, Collective.ALL_MAX)
        return x

    def all_gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Concatenate the ranks' tensors by columns. Rank r holds columns[r] of the result.

        The result may be shared with other ranks: it is read-only, and valid only until the next collective.
        """
        return self._transport.all_gather(x, columns) if self._transport else x
