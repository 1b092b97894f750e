"""The kinds of row in the table of vLLM's flags, and how a parser applies them."""

import argparse
import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from launcher import flag_values
from launcher.flags import group_named
from launcher.parser import CommandParser

_ALREADY = "Lockstep already behaves so"
_UNSET = ("", "none", "{}", "[]")


@dataclass(frozen=True)
class Flag:
    """A flag, parsed from its usage: its names, then what it takes.

    That is nothing for a switch, a word in capitals for any value, `...` for several, `JSON` for an object with dotted
    keys, or the neutral values, as in `auto|hf`.
    """

    names: tuple[str, ...]
    takes: str

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def dest(self) -> str:
        return f"vllm{self.name}"

    @property
    def neutral_values(self) -> list[str]:
        return [] if self.takes.isupper() or self.takes in ("", "...") else self.takes.split("|")

    def is_neutral(self, value: Any) -> bool:
        if not self.takes:
            return not value
        words = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        return all(_plain(word) in (*_UNSET, *self.neutral_values) for word in words)


def _plain(word: str) -> str:
    with contextlib.suppress(argparse.ArgumentTypeError):
        return str(flag_values.integer(word))
    return "".join(word.lower().split())


class _Row:
    def __init__(self, usages: str) -> None:
        """`usages` is a comma-separated list, as `Flag` describes."""
        self.flags: list[Flag] = []
        for words in map(str.split, usages.split(",")):
            names = tuple(word for word in words if word.startswith("-"))
            self.flags.append(Flag(names, " ".join(words[len(names) :])))


class Implemented(_Row):
    """Options of ours, declared in their Structs."""


class Ignored(_Row):
    """Accepted with any value, and logged once with the reason why it has no effect."""

    def __init__(self, reason: str, usages: str) -> None:
        super().__init__(usages)
        self.reason = reason


class Refused(_Row):
    """Accepted only with a neutral value: a switch that is off, nothing, or one that its usage lists."""

    def __init__(self, remedy: str, usages: str) -> None:
        super().__init__(usages)
        self.remedy = remedy


class Translated(_Row):
    """Sets options of ours. `translate` returns whether it had an effect, or raises ValueError to refuse a value."""

    def __init__(self, meaning: str, usages: str, translate: Callable[[Any, argparse.Namespace], bool]) -> None:
        super().__init__(usages)
        self.meaning = meaning
        self.translate = translate


Row = Implemented | Ignored | Refused | Translated


def add_rules(parser: CommandParser, table: Sequence[Row]) -> None:
    """Add the table's flags. Parsing then refuses some, and leaves the lines to log in `notes`."""
    group = group_named(parser, "vllm")
    for row in table:
        for flag in row.flags:
            if not isinstance(row, Implemented) and flag.name not in parser._option_string_actions:
                text, settings = _describe(row, flag), _settings_of(flag)
                group.add_argument(*flag.names, dest=flag.dest, default=argparse.SUPPRESS, help=text, **settings)
    parser.checks.append(functools.partial(_apply, parser, table))


def _describe(row: Ignored | Refused | Translated, flag: Flag) -> str:
    match row:
        case Ignored():
            return f"No effect: {row.reason}."
        case Refused():
            return f"Refused{' with any other value' if flag.neutral_values else ''}. {row.remedy}"
        case Translated():
            return row.meaning


def _settings_of(flag: Flag) -> dict[str, Any]:
    match flag.takes:
        case "":
            return {"action": argparse.BooleanOptionalAction}
        case "...":
            return {"action": "extend", "nargs": "+", "metavar": "ITEM"}
        case "JSON":
            return {"type": _object_or_text, "metavar": "JSON"}
        case _:
            return {"metavar": flag.takes}


def _object_or_text(text: str) -> Any:
    """Some of vLLM's objects have a short form, such as `--compilation-config 3`."""
    return flag_values.mapping(text) if text.lstrip().startswith("{") else text


def _apply(parser: CommandParser, table: Sequence[Row], arguments: argparse.Namespace, given: dict[str, str]) -> None:
    """Report every refusal at once, so that a long command line takes one round of edits."""
    unused: dict[str, list[str]] = {}  # by reason
    refusals = []
    explicit = {name: value for name, value in vars(arguments).items() if name in given and not isinstance(value, dict)}
    for row in table:
        for flag in row.flags:
            if (value := getattr(arguments, flag.dest, None)) is None:
                continue
            name = f"--no-{flag.name[2:]}" if value is False else flag.name
            try:
                if reason := _apply_row(row, flag, value, arguments):
                    unused.setdefault(reason, []).append(name)
            except (ValueError, argparse.ArgumentTypeError) as error:
                refusals.append(f"{name}{f' {value}' if flag.neutral_values else ''} is not supported. {error}")
    if refusals:
        parser.error("\n".join(refusals))
    vars(arguments).update(explicit)  # an option's own flag wins over a translated one
    arguments.notes = [
        f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}"
        for reason, names in unused.items()
    ]


def _apply_row(row: Row, flag: Flag, value: Any, arguments: argparse.Namespace) -> str | None:
    """Return why the flag has no effect, or None if it has one. Raise ValueError to refuse it."""
    match row:
        case Ignored():
            return row.reason
        case Refused() if not flag.is_neutral(value):
            accepted = f" Only {' or '.join(flag.neutral_values)} is accepted." if flag.neutral_values else ""
            raise ValueError(row.remedy + accepted)
        case Translated() if row.translate(value, arguments):
            return None
    return _ALREADY
