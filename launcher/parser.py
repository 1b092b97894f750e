"""The parser of one command: argparse, with vLLM's spellings, --config files and suggestions for typos.

Words are first rewritten into the plain spelling that argparse knows. Dotted keys and the file's entries are applied
to what it returns.
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine_wire.options.fields import suggestion
from launcher import flag_values
from launcher.config_file import ConfigFileError, Entry, read_config_file
from launcher.help import help_text, usage

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=\s]+))?(?:=(.*))?", re.DOTALL)
_ATTACHED = re.compile(r"(-O|-q)([a-z\d][\w-]*)")  # -O3
_OPPOSITES = {
    "--disable-": "--no-enable-",
    "--enable-": "--no-disable-",
    "--no-disable-": "--enable-",
    "--no-enable-": "--disable-",
}


@dataclass(frozen=True)
class _DottedKey:
    """`--flag.a.b VALUE`, which sets one key of an object. `--flag.a+ X,Y` extends a list."""

    action: argparse.Action
    path: str
    text: str


class CommandParser(argparse.ArgumentParser):
    def __init__(self, prog: str | None = None, **settings: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **settings)
        self.foreign_keys: Collection[str] = ()  # what a --config file may hold for other commands
        # Each may change the result, or call `error`. It also gets the flags that were given, as they were spelled.
        self.checks: list[Callable[[argparse.Namespace, dict[str, str]], None]] = []

    def format_usage(self) -> str:
        return f"usage: {usage(self)}\n"

    def format_help(self) -> str:
        return help_text(self, "")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:  # type: ignore[override]
        given: dict[str, str] = {}  # by destination, but for dotted keys
        words, dotted = self._respell(list(sys.argv[1:] if args is None else args), given)
        arguments, rest = super().parse_known_args(words, namespace)
        if "config" in given:
            self._apply_file(arguments, given)
        for key in dotted:
            with self._reporting(f"{key.action.option_strings[0]}.{key.path}"):
                _set_key(arguments, key)
        for check in self.checks:
            check(arguments, given)
        return arguments, rest

    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        """Keep a flag's value `--`, as in --stop=--. Python 3.11 drops it, and gives the flag an empty list."""
        if not (action.option_strings and "--" in words):
            return super()._get_values(action, words)
        values = [self._get_value(action, word) for word in words]
        return values if action.nargs in ("+", "*") else values[0]

    def _respell(self, words: list[str], given: dict[str, str]) -> tuple[list[str], list[_DottedKey]]:
        plain, dotted = [], []
        while words and words[0] != "--":
            word = words.pop(0)
            if attached := _ATTACHED.fullmatch(word):
                word = "=".join(attached.groups())
            if not (match := _FLAG.fullmatch(word)):
                plain.append(word)
                continue
            name, path, value = match.groups()
            if name in ("--help", "-h") and (value or (words and words[0] == "all")):
                print(help_text(self, value or "all"), end="")
                self.exit()
            flag = self._find(name) or self.error(self._lacks_value(plain) or self._unknown(name))
            action = self._option_string_actions[flag]
            if path:
                if value is None and (not words or words[0].startswith("--")):
                    self.error(f"argument {word}: expected one argument")
                dotted.append(_DottedKey(action, path, words.pop(0) if value is None else value))
                continue
            if action.dest == "config" and "config" in given:
                self.error("--config is given twice; merge the two files")
            if isinstance(action, argparse.BooleanOptionalAction):
                if value is None and words and words[0].lower() in ("true", "false"):
                    value = words.pop(0)
                with self._reporting(flag):
                    flag, value = _switch_flag(action, flag, "true" if value is None else value), None
            given[action.dest] = flag
            plain.append(flag if value is None else f"{flag}={value}")
        return plain + words, dotted

    def _find(self, name: str) -> str | None:
        """Return the declared flag for a name that may have underscores, or `disable` for `no-enable`."""
        flag = name.replace("_", "-")
        opposites = (other + flag.removeprefix(each) for each, other in _OPPOSITES.items() if flag.startswith(each))
        return next((each for each in (flag, *opposites) if each in self._option_string_actions), None)

    def _lacks_value(self, words: list[str]) -> str | None:
        """Explain a last flag that needs a value, without quoting the word after it, which may be a key."""
        if words and (action := self._option_string_actions.get(words[-1])) and action.nargs in (None, "+"):
            return f"{words[-1]} needs a value. If that starts with a dash, write {words[-1]}=VALUE."
        return None

    def _unknown(self, name: str) -> str:
        flags = {flag.lstrip("-"): flag for flag in self._option_string_actions}
        word = name.lstrip("-").replace("_", "-")
        starting = [flag for each, flag in flags.items() if each.startswith(f"{word}-")]  # --gpu-memory
        near = re.sub(r"[\w-]+(?=\?)", lambda match: flags[match[0]], suggestion(word, flags))
        hint = f" Did you mean {starting[0]}?" if len(starting) == 1 and word not in flags else near
        return f"there is no flag {name}.{hint or ' --help=all lists them.'}"

    def _apply_file(self, arguments: argparse.Namespace, given: dict[str, str]) -> None:
        """Apply the entries for flags that the command line has not given, and add them to `given`."""
        try:
            entries = read_config_file(arguments.config)
        except ConfigFileError as error:
            self.error(f"argument --config: {error}")
        overruled = set(given)
        for entry in sorted(entries, key=lambda each: "." in each.key):
            name, _, path = entry.key.strip().lstrip("-").partition(".")
            flag = self._find(f"--{name}") or self._find(f"-{name}")
            if flag is None and name.replace("-", "_").removeprefix("no_") in self.foreign_keys:
                continue
            if flag is None or (action := self._option_string_actions[flag]).dest in ("config", "help", "version"):
                self.error(f"{entry.where}: {f'{flag} cannot be in a file' if flag else self._unknown(f'--{name}')}")
            if action.dest in overruled:
                continue
            with self._reporting(flag, f"{entry.where}: "):
                if path:
                    _set_key(arguments, _DottedKey(action, path, entry.value_json or entry.words[0]))
                else:
                    self._apply_entry(arguments, action, flag, entry)

    def _apply_entry(self, arguments: argparse.Namespace, action: argparse.Action, flag: str, entry: Entry) -> None:
        words = entry.words
        if action.nargs in ("+", "*"):
            action(self, arguments, self._get_values(action, words), flag)
        elif isinstance(action, argparse._ExtendAction):  # one item each time
            for word in words:
                action(self, arguments, self._get_values(action, [word]), flag)
        elif entry.is_list and len(words) > 1:
            raise argparse.ArgumentTypeError("it takes one value, and not a list")
        elif isinstance(action, argparse.BooleanOptionalAction):
            action(self, arguments, None, _switch_flag(action, flag, words[0]))
        elif action.nargs == 0:
            setattr(arguments, action.dest, flag_values.switch(words[0]))
        else:
            action(self, arguments, self._get_values(action, words), flag)

    @contextlib.contextmanager
    def _reporting(self, flag: str, where: str = "") -> Iterator[None]:
        try:
            yield
        except (argparse.ArgumentTypeError, argparse.ArgumentError) as error:
            self.error(f"{where}argument {flag}: {getattr(error, 'message', error)}")


def _switch_flag(action: argparse.Action, flag: str, value: str) -> str:
    """Return --name or --no-name, whichever `flag` with this value amounts to."""
    name = action.option_strings[0]
    return name if flag_values.switch(value) != flag.startswith("--no-") else f"--no-{name[2:]}"


def _set_key(arguments: argparse.Namespace, key: _DottedKey) -> None:
    action, (*parents, last) = key.action, key.path.removesuffix("+").split(".")
    if action.metavar != "JSON":
        raise argparse.ArgumentTypeError(f"{action.option_strings[0]} takes no JSON object, and so has no keys")
    if not isinstance(target := getattr(arguments, action.dest, None), dict):
        setattr(arguments, action.dest, target := {})
    for name in parents:
        if not isinstance(target.get(name), dict):
            target[name] = {}
        target = target[name]
    if key.path.endswith("+"):
        target[last] = [*(target[last] if isinstance(target.get(last), list) else ()), *key.text.split(",")]
    else:
        target[last] = flag_values.untyped(key.text)
