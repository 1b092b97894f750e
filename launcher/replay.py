"""`lockstep replay`: run an incident's step again."""

import argparse
import tempfile

from rich.console import Console

from client.incidents.replay import replay
from client.incidents.report import incident_report, text
from engine_wire.options.config import EngineConfig
from launcher import incidents
from launcher.flags import add_flags, read_flags
from launcher.output import print_json

REPEATS = 3  # the exit code; 1 and 2 are for errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.epilog = f"The exit code is {REPEATS} if the fault repeats, and 0 if it does not."
    parser.epilog += " The engine's flags take the place of what was recorded."
    parser.add_argument("id", metavar="ID", help="The incident's id, or the path of its file.")
    incidents.add_source_arguments(parser)
    add_flags(parser, "engine", EngineConfig(), omit=["incident_dir"], has_defaults=False, split=True)


def _run(arguments: argparse.Namespace) -> int:
    incident, config = incidents.find(arguments), read_flags(arguments, EngineConfig)
    given = {name: getattr(config, name) for name in vars(arguments) if name in EngineConfig.__struct_fields__}
    with tempfile.TemporaryDirectory() as folder:
        finding = replay(incident, given | {"incident_dir": folder})
    if arguments.json:
        print_json(finding)
    else:
        console = Console()
        if finding.new_incident:
            console.print(incident_report(finding.new_incident), end="\n\n")
        console.print(*map(text, finding.notes), text(finding.summary, "bold"), sep="\n")
    return REPEATS if finding.repeats else 0
