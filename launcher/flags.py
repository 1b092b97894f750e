"""Command-line flags, generated from the fields of a Struct."""

import argparse
import functools
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import inspect

from client.server.config import ServerConfig
from engine_wire.errors import InvalidRequestError, StartupError
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import Declared, Field, check_encodable, convert, fields_of, suggestion
from launcher import flag_values
from launcher.help import GROUP_OF

_TAKE_SEVERAL_WORDS = ("lora_modules", "allowed_media_domains", "faults", "api_key")
_TAKE_WORDS_OR_JSON = ("allowed_origins", "allowed_hosts")
_TAKE_THE_LAST_LIST = ("served_model_name",)
_NEVER_BLANK = ("ssl_certfile", "ssl_keyfile", "chat_template")  # an unset shell variable must not drop these

# Sampling fields that mean nothing in one chat turn.
NOT_FOR_GENERATE = ("logprobs", "prompt_logprobs", "n", "priority", "cache_salt")


class _WordsOrJson(argparse.Action):
    """--name A B, --name A --name B, and --name '["A", "B"]'."""

    def __call__(self, _: object, namespace: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        items = [item for word in words for item in flag_values.items(word, is_text=True)]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *items])


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    defaults: msgspec.Struct,
    *,
    omit: Collection[str] = (),
    has_defaults: bool = True,
    split: bool = False,
) -> None:
    """Add a flag for each field, under `title`, or with `split` in its own group of the help if it has one.

    Without `has_defaults`, flags that are not given are missing from the result.
    """
    for field in fields_of(type(defaults)):
        if field.name in omit:
            continue
        default, settings = getattr(defaults, field.name), _settings_of(field)
        if isinstance(defaults, EngineConfig | ServerConfig) and default is None and "type" in settings:
            settings["type"] = functools.partial(_optional, field, settings["type"])
        text = f"{field.help} Default: {default}." if has_defaults and default not in (None, "") else field.help
        settings |= {"help": text.replace("%", "%%"), "default": default if has_defaults else argparse.SUPPRESS}
        group = group_named(parser, GROUP_OF.get(field.name, title) if split else title)
        group.add_argument(flag_of(field.name), *field.aliases, dest=field.name, **settings)


def group_named(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    groups = {group.title: group for group in parser._action_groups}
    return groups.get(title) or parser.add_argument_group(title)


def read_flags(arguments: argparse.Namespace, struct: type[Declared]) -> Declared:
    values = {name: value for name, value in vars(arguments).items() if name in struct.__struct_fields__}
    try:
        check_encodable(values)
        return convert(values, struct)
    except InvalidRequestError as error:
        raise StartupError(f"Invalid {flag_of(error.param or '')}: {str(error).partition(': ')[2]}") from None


def _settings_of(field: Field) -> dict[str, Any]:
    """Return the keywords of `add_argument` that follow from the field's type."""
    match field.kind:
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType(values):
            parse_choice = functools.partial(_choice, {str(value): value for value in values})
            return {"type": _respelling(field, parse_choice), "metavar": "{" + ",".join(map(str, values)) + "}"}
        case inspect.VarTupleType() if field.name in _TAKE_SEVERAL_WORDS:
            return {"action": "extend", "nargs": "+", "metavar": "ITEM"}
        case inspect.VarTupleType() if field.name in _TAKE_WORDS_OR_JSON:
            return {"action": _WordsOrJson, "nargs": "+", "metavar": "ITEM"}
        case inspect.VarTupleType() if field.name in _TAKE_THE_LAST_LIST:
            return {"nargs": "+", "metavar": "NAME"}
        case inspect.VarTupleType(item_type):
            parse_items = functools.partial(flag_values.items, is_text=isinstance(item_type, inspect.StrType))
            return {"action": "extend", "type": parse_items, "metavar": "ITEM"}
        case inspect.DictType():
            return {"type": flag_values.mapping, "metavar": "JSON"}
        case inspect.IntType():
            return {"type": _respelling(field, flag_values.integer), "metavar": "N"}
        case inspect.FloatType():
            return {"type": flag_values.number, "metavar": "N"}
        case _:
            return {"type": _respelling(field, str), "metavar": "TEXT"}


def _optional(field: Field, parse: Callable[[str], Any], text: str) -> Any:
    """As in vLLM, None or an empty word leaves an option unset."""
    return None if text == "None" or not (text or field.name in _NEVER_BLANK) else parse(text)


def _respelling(field: Field, parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: field.spellings[text.lower()] if text.lower() in field.spellings else parse(text)


def _choice(choices: dict[str, Any], text: str) -> Any:
    if text.lower() in choices:
        return choices[text.lower()]
    raise argparse.ArgumentTypeError(
        f"{text!r} is not supported. Choose from {', '.join(choices)}.{suggestion(text, choices)}"
    )
