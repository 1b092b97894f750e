"""Turns a bare value, such as 123, into JSON of the type that the tool's schema gives it."""

import contextlib
import json
import re
from typing import Any, NoReturn, Self

from msgspec import Struct

from .schemas import TYPES, Case, Schema, UnsupportedSchemaError, cases_of, kind_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
LONGEST_WORD = len("false")
_TYPE_BY_FIRST = {"[": "array", "{": "object"} | dict.fromkeys("-0123456789", "integer")
_PYTHON_PART = re.compile(r""""(?:\\.|[^"\\])*+"?|'((?:\\.|[^'\\])*+)('?)|True|False|None""", re.DOTALL)
_IN_SINGLE_QUOTES = re.compile(r'\\.|"', re.DOTALL)


class ValueType(Struct, frozen=True, omit_defaults=True):
    types: frozenset[str] = TYPES
    strings: frozenset[str] = frozenset()  # constants, which stay strings even if they look like another type

    @classmethod
    def of(cls, cases: list[Case]) -> Self:
        types = frozenset(name for case in cases for name in case.types) or TYPES
        constants = (each for case in cases for each in case.constants or ()) if len(types) > 1 else ()
        return cls(types, frozenset(each for each in constants if isinstance(each, str)))

    def must_be_string(self, start: str) -> bool:
        """Return whether a value is a string, however it goes on. `start` is longer than LONGEST_WORD."""
        return "string" in self.types and _TYPE_BY_FIRST.get(start[0]) not in self.types

    def to_json(self, text: str, *, has_python_words: bool) -> str:
        """Read a whole value. What fits no type of the schema stays a string, for the caller to judge."""
        if "string" not in self.types:
            bare = text.strip()
            for candidate in (bare, _WORDS.get(bare.lower()) or _PYTHON_PART.sub(_from_python, bare)):
                if _type_of(candidate):
                    return candidate
        elif text not in self.strings and text[:1].strip():
            candidate = _PYTHON_PART.sub(_from_python, text) if has_python_words else text
            is_word = candidate in _WORDS.values()
            if (is_word or not self.must_be_string(text)) and _type_of(candidate) in self.types - {"string"}:
                return candidate
        return json.dumps(text, ensure_ascii=False)


class Signature(Struct, frozen=True, omit_defaults=True):
    """The types of a tool's arguments."""

    listed: dict[str, ValueType] = {}
    others: ValueType = ValueType()

    @classmethod
    def of(cls, schema: Schema) -> Self:
        try:
            objects = cases_of([schema], schema)
        except UnsupportedSchemaError:
            return cls()
        listing: dict[str, list[Case]] = {}
        for case in objects:
            for key in case.keys:
                listing.setdefault(key, []).append(case)

        def type_of(key: str | None, owners: list[Case]) -> ValueType:
            with contextlib.suppress(UnsupportedSchemaError):
                return ValueType.of([case for owner in owners for case in cases_of(owner.of_key(key), schema)])
            return ValueType()

        return cls({key: type_of(key, owners) for key, owners in listing.items()}, type_of(None, objects))

    def type_of(self, key: str) -> ValueType:
        return self.listed.get(key, self.others)


def _type_of(text: str) -> str | None:
    """Return the type of a JSON text, or None if it is not JSON."""
    try:
        return kind_of(json.loads(text, parse_int=lambda _: 0, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _from_python(part: re.Match[Any]) -> str:
    """Respell a string or a word of a Python literal as JSON. Some templates write lists and objects so."""
    if not part[2]:
        return _PYTHON_WORDS.get(part[0], str(part[0]))
    text = _IN_SINGLE_QUOTES.sub(lambda each: {"\\'": "'", '"': '\\"'}.get(each[0], each[0]), part[1])
    return f'"{text}"'
