"""Command-line flags, generated from the fields of a Struct."""

import argparse
import contextlib
import functools
import json
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import inspect

from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.options.fields import Declared, convert, fields_of

_PARSERS = {inspect.IntType: int, inspect.FloatType: float}
# For compatibility with other servers. Not for every switch, since it would swallow the next positional argument.
_MAY_TAKE_A_VALUE = ("enforce_eager",)
_TAKE_SEVERAL_WORDS = ("lora_modules", "allowed_media_domains", "faults", "api_key")
_TAKE_WORDS_OR_JSON = ("allowed_origins", "allowed_hosts")

# Sampling fields that mean nothing in one chat turn.
NOT_FOR_GENERATE = ("logprobs", "prompt_logprobs", "n", "priority", "cache_salt")


class _Switch(argparse.Action):
    """--name and --no-name, and also --name true and --name false."""

    def __init__(self, option_strings: list[str], dest: str, default: bool, help: str) -> None:
        flags = [*option_strings, *(f"--no-{flag[2:]}" for flag in option_strings if flag.startswith("--"))]
        super().__init__(flags, dest, "?", default=default, type=str.lower, choices=("true", "false"), help=help)

    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, (value != "false") != str(flag).startswith("--no-"))


class _WordsOrJson(argparse.Action):
    """--name A B, --name A --name B, and --name '["A", "B"]'."""

    def __call__(self, _: object, namespace: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        items = [item for word in words for item in _items(word, is_text=True)]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *items])


def _items(text: str, *, is_text: bool) -> list[Any]:
    """Parse one list item, or a JSON list of them."""
    with contextlib.suppress(ValueError):
        if text.startswith('["') or not is_text:
            return value if isinstance(value := json.loads(text), list) else [value]
    return [text]


def _object(text: str) -> Any:
    """Parse a JSON object, or comma-separated NAME=VALUE pairs."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return {name.strip(): json.loads(value) for name, value in (pair.split("=", 1) for pair in text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a JSON object nor NAME=VALUE") from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    defaults: msgspec.Struct,
    *,
    omit: Collection[str] = (),
    has_defaults: bool = True,
) -> None:
    """Add a flag for each field. Without `has_defaults`, flags that are not given are missing from the result."""
    group = parser.add_argument_group(title)
    for field in fields_of(type(defaults)):
        if field.name in omit:
            continue
        default = getattr(defaults, field.name)
        settings: dict[str, Any]
        match field.kind:
            case inspect.BoolType():
                settings = {"action": _Switch if field.name in _MAY_TAKE_A_VALUE else argparse.BooleanOptionalAction}
            case inspect.LiteralType(values):
                settings = {"choices": values, "type": type(values[0])}
            case inspect.VarTupleType() if field.name in _TAKE_SEVERAL_WORDS:
                settings = {"action": "extend", "nargs": "+", "metavar": "ITEM"}
            case inspect.VarTupleType() if field.name in _TAKE_WORDS_OR_JSON:
                settings = {"action": _WordsOrJson, "nargs": "+", "metavar": "ITEM"}
            case inspect.VarTupleType(item_type):
                parse_items = functools.partial(_items, is_text=isinstance(item_type, inspect.StrType))
                settings = {"action": "extend", "type": parse_items, "metavar": "ITEM"}
            case inspect.DictType():
                settings = {"type": _object, "metavar": "JSON"}
            case _:
                parse = _PARSERS.get(type(field.kind), str)
                settings = {"type": parse, "metavar": "TEXT" if parse is str else "N"}
        settings["help"] = f"{field.help} Default: {default}." if has_defaults and default is not None else field.help
        settings["default"] = default if has_defaults else argparse.SUPPRESS
        group.add_argument(flag_of(field.name), *field.aliases, dest=field.name, **settings)


def read_flags(arguments: argparse.Namespace, struct: type[Declared]) -> Declared:
    values = {name: value for name, value in vars(arguments).items() if name in struct.__struct_fields__}
    try:
        return convert(values, struct)
    except InvalidRequestError as error:
        raise StartupError(f"Invalid {flag_of(error.param or '')}: {str(error).partition(': ')[2]}") from None
