"""Flags and report of `lockstep doctor`."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from client.incidents.report import text
from client.models.config import describe_model
from client.models.files import ModelFiles
from client.options import engine_config
from client.server.config import ServerConfig
from client.server.options import check_options
from client.server.tls import read_pem
from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import Notice
from engine_wire.messages.doctor import Check, DoctorLaunch
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig
from engine_wire.system.processes import describe_exit
from launcher.children import only_child
from launcher.doctor import host
from launcher.engine_flags import add_engine_flags
from launcher.flags import add_flags, read_flags
from launcher.output import add_json_flag, print_json
from launcher.parser import CommandParser

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}
_RANKS_REMEDY = "Fix any failure above, or else report what it printed."


def add_arguments(parser: CommandParser) -> None:
    parser.set_defaults(run=_run)
    parser.epilog = (
        "Give it the flags that you will serve with. It loads no weights. The exit code is 1 after a failure."
    )
    add_json_flag(parser)
    add_flags(parser, "server", ServerConfig(), split=True)
    add_engine_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    config = engine_config(msgspec.structs.asdict(read_flags(arguments, EngineConfig)))
    check_options(server := read_flags(arguments, ServerConfig), config)
    read_pem(server)
    console, checks = Console(quiet=arguments.json), []
    for check in _checks(config):
        checks.append(check)
        console.print(_row(check))
    has_passed = all(check.result != "failed" for check in checks)
    if arguments.json:
        print_json({"passed": has_passed, "checks": list(map(msgspec.structs.asdict, checks))})
    return 0 if has_passed else 1


def _checks(config: EngineConfig) -> Iterator[Check]:
    yield host.check_cpu(config, Path("/proc/cpuinfo").read_text())
    yield host.check_shared_memory(config)
    yield host.check_names()
    yield host.check_folders(config)
    try:
        spec = describe_model(ModelFiles(config), config)
    except StartupError as error:
        spec = None
        yield Check("memory", "failed", "The model's memory needs are unknown.", str(error))
    try:
        yield from _check_ranks(config, spec)
    except OSError as error:  # for example, no memfd for the launch spec
        yield Check("ranks", "failed", f"The process that starts them cannot run: {error}", _RANKS_REMEDY)


def _check_ranks(config: EngineConfig, spec: ModelSpec | None) -> Iterator[Check]:
    reader, writer = os.pipe()
    launch = DoctorLaunch(config, spec, writer)
    with open(reader, "rb") as lines, only_child("engine_proc.diagnostics.doctor", launch, [writer]) as child:
        os.close(writer)
        for line in lines:
            if isinstance(message := msgspec.json.decode(line, type=Check | Notice), Check):
                yield message
            else:
                Console(stderr=True).print(text(message.text, "dim"), soft_wrap=True)
        if child.wait():
            found = f"The process that starts them {describe_exit(child.returncode)}."
            yield Check("ranks", "failed", found, _RANKS_REMEDY)


def _row(check: Check) -> Table:
    """Rows are printed as they come, so column widths are fixed."""
    row = Table.grid(padding=(0, 2))
    for width in (13, 7, None):
        row.add_column(width=width, overflow="fold")
    row.add_row(text(check.name, "bold"), text(check.result, _STYLES[check.result]), text(check.found))
    if check.remedy:
        row.add_row("", "", text(check.remedy, "italic"))
    return row
