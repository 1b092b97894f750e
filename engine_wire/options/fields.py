"""Validates options and request fields against their Structs, and lists them for flags and docs."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from engine_wire.errors import InvalidRequestError

Declared = TypeVar("Declared", bound=msgspec.Struct)
MAX_INT = 2**63 - 1


@dataclass(frozen=True)
class Field:
    name: str
    kind: inspect.Type  # without None
    default: Any
    help: str
    aliases: tuple[str, ...]
    spellings: Mapping[str, Any]


def about(text: str, *aliases: str, spellings: Mapping[str, Any] | None = None) -> msgspec.Meta:
    """Declare a field's help text, any alias flags, and any other spellings of its values, in lower case."""
    return msgspec.Meta(description=text, extra={"aliases": aliases, "spellings": spellings or {}})


def fields_of(struct: type[msgspec.Struct]) -> list[Field]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    found = []
    for field in info.fields:
        assert isinstance(field.type, inspect.Metadata), f"{field.name} has no help text"
        kind = field.type.type
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        text = (field.type.extra_json_schema or {})["description"]
        found.append(Field(field.name, kind, field.default, text, **(field.type.extra or {})))
    return found


def respelled(values: Mapping[str, Any], struct: type[msgspec.Struct]) -> dict[str, Any]:
    """Replace the aliases of keywords, and the other spellings of their values, with the declared ones."""
    result = dict(values)
    for field in fields_of(struct):
        for keyword in (alias[2:].replace("-", "_") for alias in field.aliases if alias.startswith("--")):
            if keyword in result:
                result[field.name] = result.pop(keyword)
        if isinstance(value := result.get(field.name), str | int):
            result[field.name] = field.spellings.get(str(value).lower(), value)
    return result


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word that is nearest, or "" if none is near."""
    nearest = difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def to_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert values that a Python caller may pass but no message can carry: paths, NumPy values, subclasses."""

    def simplify(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return str.__str__(os.fspath(value))
        if hasattr(value, "tolist"):
            return value.tolist()
        for kind in (int, float):
            if isinstance(value, kind):
                return kind(value)
        raise TypeError

    plain = {}
    for name, value in values.items():
        try:
            plain[name] = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=simplify)
        except (TypeError, ValueError, RecursionError):
            raise InvalidRequestError(f"{name} cannot be {reprlib.repr(value)}", name) from None
    return plain


def check_encodable(values: Mapping[str, Any]) -> None:
    """Raise for an option that no other process could be told of: a huge number, or text that is not Unicode."""
    for name, value in values.items():
        try:
            msgspec.msgpack.encode(value)
        except OverflowError:
            raise InvalidRequestError(f"{name}: it holds a number that is too large", name) from None
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{name}: it holds bytes that are not UTF-8", name) from None


def convert(values: Mapping[str, Any], struct: type[Declared]) -> Declared:
    """Build a Struct, or raise an error that names the field, the limit and the value."""
    try:
        return msgspec.convert(values, struct, str_keys=True)  # JSON has no other keys
    except msgspec.ValidationError as error:
        problem, path, *_ = [*re.split(r" - at (?:`key` in )?`\$\.([\w.\[\]]+)`$", str(error)), ""]
        problem = problem[0].lower() + problem[1:200].replace("`", "")
        if not path:
            missing = re.search(r"field (\w+)$", problem)
            raise InvalidRequestError(problem, missing[1] if missing else None) from None
        name = re.split(r"\W", path)[0]
        if problem.startswith("invalid enum value"):
            problem = f"expected one of {', '.join(map(str, _choices_of(struct, name)))}"
        message = f"{path}: {problem}; {name} is {reprlib.repr(values[name])}"
        raise InvalidRequestError(message, name) from None
    except UnicodeEncodeError:
        raise InvalidRequestError("a field holds text that is not valid Unicode") from None


def _choices_of(struct: type[msgspec.Struct], name: str) -> list[Any]:
    """Return the literal values that a field accepts, at any depth."""
    choices: list[Any] = []
    kinds = [inspect.type_info(field.type) for field in msgspec.structs.fields(struct) if field.name == name]
    for kind in kinds:
        match kind:
            case inspect.LiteralType(values):
                choices += values
            case inspect.Metadata(inner) | inspect.ListType(inner) | inspect.DictType(inner):
                kinds.append(inner)
            case inspect.UnionType(members):
                kinds += members
            case inspect.StructType(fields=fields):
                kinds += (field.type for field in fields)
    return choices
