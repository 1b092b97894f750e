"""Block hashes for prefix caching: a SHA-256 chain, so that no caller can craft a collision.

Each link hashes a MessagePack array, which is unambiguous. Whatever else changes keys and values joins an array: the
root's if it affects the whole sequence, as a LoRA adapter does, or a block's if it affects a range, as an image does.
"""

import hashlib

import msgspec

from engine_wire.messages.client_messages import Request


def root_hash(request: Request) -> bytes:
    return hash_link("root", request.tenant, request.params.cache_salt, request.adapter and request.adapter.digest)


def hash_link(*fields: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(fields)).digest()
