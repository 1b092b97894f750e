"""The format in which LoRA adapters pass from the client to the ranks.

The client validates an adapter and appends it to an unlinked file that the ranks inherit. So all ranks see the same
valid adapter, whatever happens to its folder. An adapter is identified by its offset in the file, which is never
reused. It is stored as the index's length (8 bytes), the index, then the factors.
"""

import os

import msgspec
from msgspec import Struct

from engine_wire.model.spec import ITEM_BYTES, ModelSpec

LENGTH_BYTES = 8


class AdapterRef(Struct, frozen=True, array_like=True, weakref=True):
    """An adapter's handle. The client has one per adapter, and keeps the adapter stored while it lives."""

    offset: int
    digest: bytes  # of its contents


class Factors(Struct, frozen=True, array_like=True):
    """One module's A [lora_rank, inputs] and then its B [outputs, lora_rank], in the model's dtype."""

    lora_rank: int
    scale: float
    start: int  # in bytes, from the end of the index


AdapterIndex = dict[str, Factors]  # by the module's full name


def stored_bytes(fd: int, offset: int, spec: ModelSpec) -> int:
    """Return the size of the adapter at `offset`."""
    index_bytes = int.from_bytes(os.pread(fd, LENGTH_BYTES, offset), "little")
    index = msgspec.msgpack.decode(os.pread(fd, index_bytes, offset + LENGTH_BYTES), type=AdapterIndex)
    shapes, item_bytes = spec.linear_modules(), ITEM_BYTES[spec.dtype]
    ends = (each.start + each.lora_rank * sum(shapes[module]) * item_bytes for module, each in index.items())
    return LENGTH_BYTES + index_bytes + max(ends, default=0)
