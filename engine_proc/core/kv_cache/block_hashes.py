"""The keys of the prefix cache: a chain of SHA-256 hashes, so that no caller can craft a collision.

Each link hashes a MessagePack array, which cannot be read in two ways. Whatever else changes keys and
values joins an array: the root's if it bears on the whole sequence, as an adapter does, or a block's
if it bears on a stretch, as an image does.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from engine_wire.messages.client_messages import Request


def root_key(request: Request) -> bytes:
    return _hash("root", request.tenant, request.params.cache_salt, request.adapter and request.adapter.digest)


def block_key(previous: bytes, token_ids: Sequence[int], images: Sequence[tuple[int, bytes]]) -> bytes:
    return _hash(previous, token_ids, images)


def _hash(*fields: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(fields)).digest()
