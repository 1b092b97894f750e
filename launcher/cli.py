"""The command line, `lockstep` or `python -m launcher`: argument parsing, `serve` and `generate`."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from client import Engine, LockstepError, SamplingParams
from client.server.api_keys import find_api_keys
from client.server.config import ServerConfig
from client.telemetry.log import log, log_queue
from client.version import version
from engine_wire.options.config import EngineConfig
from engine_wire.options.fields import suggestion
from launcher import incidents, replay, status
from launcher.doctor import command as doctor
from launcher.downloads import log_downloads
from launcher.drill import command as drill
from launcher.engine_flags import add_engine_flags, export_hf_token
from launcher.flags import NOT_FOR_GENERATE, add_flags, read_flags
from launcher.logs import LogConfig, set_up_logging
from launcher.parser import CommandParser


def main() -> int:
    arguments = parse(sys.argv[1:])
    try:
        set_up_logging(read_flags(arguments, LogConfig))
        export_hf_token(arguments)
        for note in getattr(arguments, "notes", ()):
            log.warning("%s", note)
        return arguments.run(arguments) or 0
    except LockstepError as error:
        log_queue.drain()  # the error comes last
        print(f"lockstep: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `generate ... | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command and its flags. After --help, --version or a mistake, print and exit."""
    name, *flags = words if words and not words[0].startswith("-") else ["serve", *words]
    if name not in _COMMANDS:
        hint = suggestion(name, _COMMANDS) or " To serve a model, write `lockstep serve MODEL`."
        message = f"there is no command {name!r}.{hint} The commands are {', '.join(_COMMANDS)}."
        print(f"lockstep: error: {message}", file=sys.stderr)
        sys.exit(2)
    return parser_of(name).parse_args(flags)


def parser_of(command: str) -> CommandParser:
    add_arguments, description = _COMMANDS[command]
    parser = CommandParser(f"lockstep {command}", description=description)
    parser.add_argument("-v", "--version", action="version", version=version(), help="Print the version and exit.")
    add_arguments(parser)
    return parser


def _add_serve_arguments(parser: CommandParser) -> None:
    parser.set_defaults(run=_serve)
    others = ", ".join(name for name in _COMMANDS if name != "serve")
    parser.epilog = (
        "Flags may be spelled as in vLLM: --max_model_len=32k, --limit-mm-per-prompt.image 2. "
        f"Other commands, each with its own --help: {others}."
    )
    add_flags(parser, "server", ServerConfig(), split=True)
    add_engine_flags(parser)


def _add_generate_arguments(parser: CommandParser) -> None:
    parser.set_defaults(run=_generate)
    parser.add_argument("text", help="What the user says.")
    add_flags(parser, "sampling", SamplingParams(max_tokens=None), omit=NOT_FOR_GENERATE)
    add_engine_flags(parser, omit=["seed"], takes_model=False)  # --seed is the request's


def _engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return msgspec.structs.asdict(read_flags(arguments, EngineConfig))


def _serve(arguments: argparse.Namespace) -> None:
    from client.server.main import serve
    from client.supervisor.supervisor import Supervisor

    arguments.api_key = find_api_keys(arguments.api_key)  # not as the flag's default, which --help would print
    supervisor, config = Supervisor(_engine_options(arguments)), read_flags(arguments, ServerConfig)
    log_downloads(supervisor.config, lambda: supervisor.state != "starting")
    serve(supervisor, config)


def _generate(arguments: argparse.Namespace) -> None:
    params, started = read_flags(arguments, SamplingParams), threading.Event()
    log_downloads(read_flags(arguments, EngineConfig), started.is_set)
    with Engine(**_engine_options(arguments)) as engine:
        started.set()
        for delta in engine.stream([{"role": "user", "content": arguments.text}], params):
            print(delta.text, end="", flush=True)
        print()


_COMMANDS: dict[str, tuple[Callable[[CommandParser], None], str]] = {
    "serve": (_add_serve_arguments, "Serve a model over HTTP. This is the default command."),
    "generate": (_add_generate_arguments, "Stream one chat turn to the terminal."),
    "status": (status.add_arguments, "Show a running server's ranks."),
    "incidents": (incidents.add_arguments, "List incidents, or show one."),
    "replay": (replay.add_arguments, "Run an incident's step again on fresh ranks, and say whether its fault repeats."),
    "doctor": (doctor.add_arguments, "Check this host, and a real all-reduce between ranks."),
    "drill": (drill.add_arguments, "Start a server, cause each kind of fault under load, and report what callers saw."),
}
