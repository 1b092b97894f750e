"""Decodes a caller's JSON, and names the field if a number overflows a float."""

import json
import math
from typing import Any

import msgspec

from engine_wire.errors import InvalidRequestError

_MAX_NAME_CHARS = 100


def decode_json(text: bytes | bytearray | str, kind: Any = Any, *, field: str | None = None) -> Any:
    """Decode a request body, or the JSON text in one `field`. Bad syntax raises msgspec's errors."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        if "out of range" not in str(error):
            raise
    try:  # msgspec's error omits the keys. Python's float gives infinity, which we can search for.
        path = _path_of_infinity(json.loads(text, parse_int=float)) or []
    except ValueError as error:
        raise msgspec.DecodeError(str(error)) from None
    keys = [field, *path] if field else path
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    param = str(keys[0])[:_MAX_NAME_CHARS] if keys else None
    raise InvalidRequestError(f"{place[: 2 * _MAX_NAME_CHARS] or 'It'} holds a number too large for a float", param)


def _path_of_infinity(value: Any) -> list[str | int] | None:
    """Return the keys and indexes that lead to the first infinity, if any."""
    if not isinstance(value, dict | list):
        return [] if isinstance(value, float) and math.isinf(value) else None
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (rest := _path_of_infinity(item)) is not None:
            return [key, *rest]
    return None
