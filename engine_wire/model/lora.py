"""LoRA adapters as they pass between the processes.

The client checks an adapter and appends it to one nameless file, which the ranks inherit. So all ranks see the
same adapter, whatever becomes of its folder, and none of them can find it broken. An adapter is known by its offset
in that file, which is never used again. There it has the length of an index, in 8 bytes, then the index.
"""

import os

import msgspec
from msgspec import Struct

from engine_wire.model.spec import ITEM_BYTES, ModelSpec

LENGTH_BYTES = 8


class AdapterRef(Struct, frozen=True, array_like=True, weakref=True):
    """In the client there is one such object for each adapter, and the adapter is stored while that lives."""

    offset: int
    digest: bytes  # of its contents


class Factors(Struct, frozen=True, array_like=True):
    """One module's A [rank, inputs] and then its B [outputs, rank], in the model's dtype."""

    lora_rank: int
    scale: float
    start: int  # in bytes, from the end of the index


AdapterIndex = dict[str, Factors]  # by the module's full name


def stored_bytes(fd: int, offset: int, spec: ModelSpec) -> int:
    """The length of the adapter at that offset."""
    index_bytes = int.from_bytes(os.pread(fd, LENGTH_BYTES, offset), "little")
    index = msgspec.msgpack.decode(os.pread(fd, index_bytes, offset + LENGTH_BYTES), type=AdapterIndex)
    shapes, item_bytes = spec.linear_modules(), ITEM_BYTES[spec.dtype]
    ends = (each.start + each.lora_rank * sum(shapes[module]) * item_bytes for module, each in index.items())
    return LENGTH_BYTES + index_bytes + max(ends, default=0)
