"""The flags of every command that starts an engine: its options, the model, --config, and vLLM's flags."""

import argparse
import functools
import os
import re
from collections.abc import Collection
from typing import Any

from client.server.config import ServerConfig
from engine_wire.errors import StartupError
from engine_wire.options.config import DEFAULT_MODEL, EngineConfig
from engine_wire.options.fields import fields_of
from launcher.flags import add_flags, group_named
from launcher.logs import LogConfig
from launcher.parser import CommandParser
from launcher.vllm.rules import add_rules
from launcher.vllm.table import TABLE

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


def add_engine_flags(parser: CommandParser, *, omit: Collection[str] = (), takes_model: bool = True) -> None:
    """Call this last: a flag that the command has declared wins over the table's row of the same name."""
    if takes_model:
        text = f"A Hugging Face id or a folder; the same as --model. Default: {DEFAULT_MODEL}."
        parser.add_argument("named_model", nargs="?", metavar="MODEL", help=text)
        parser.checks.append(functools.partial(_settle_model, parser))
    parser.add_argument("--config", metavar="FILE", help="A YAML file with flags as keys. The command line wins.")
    aliases = (alias.lstrip("-").replace("-", "_") for field in fields_of(ServerConfig) for alias in field.aliases)
    parser.foreign_keys = {*ServerConfig.__struct_fields__, *aliases, *omit}
    add_flags(parser, "engine", EngineConfig(), omit=omit, split=True)
    text = "A token for gated models. By default $HF_TOKEN, or the one that `hf auth login` stored."
    group_named(parser, "model").add_argument("--hf-token", nargs="?", metavar="TEXT", help=text)
    add_flags(parser, "log", LogConfig())
    add_rules(parser, TABLE)


def export_hf_token(arguments: argparse.Namespace) -> None:
    """The token is no option of the engine, since incidents record those. `true` means the stored one."""
    token = (getattr(arguments, "hf_token", None) or "").strip()
    if token.lower() not in ("", "true", "false", "none"):
        if not (token.isascii() and token.isprintable()):  # the Hub's client would quote it in its error
            raise StartupError("--hf-token holds a character that no token has. Copy it again.")
        os.environ["HF_TOKEN"] = token


def _settle_model(parser: CommandParser, arguments: argparse.Namespace, given: dict[str, str]) -> None:
    if (named := arguments.named_model) is not None:
        if "model" in given and arguments.model != named:
            parser.error(f"the model is given twice: {named!r}, and --model {arguments.model!r}")
        arguments.model = named
    elif "model" not in given and arguments.model == DEFAULT_MODEL:
        for action in parser._actions:  # or the default model would be served, with the other's name as a key
            if action.dest in given and _may_hold_the_model(action, getattr(arguments, action.dest)):
                parser.error(
                    f"the last word after {given[action.dest]} looks like a model, but that flag has taken it. "
                    "Give the model first, or with --model."
                )


def _may_hold_the_model(action: argparse.Action, value: Any) -> bool:
    """Tell whether a flag with a varying number of words ends in one that it can spare, and that names a model."""
    spare = value[1:] if action.nargs == "+" else [value] if action.nargs == "?" and value else []
    return any(_HUB_ID.fullmatch(last) or os.path.isdir(last) for last in map(str, spare[-1:]))
