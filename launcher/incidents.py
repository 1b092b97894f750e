"""`lockstep incidents`: past incidents, from their folder or from a running server."""

import argparse
import os
import sys
import urllib.parse
from pathlib import Path

import msgspec
from rich.console import Console, RenderableType

from client.incident_files import IncidentFolder, read_incident
from client.report import incident_report, table, text
from engine_wire.errors import LockstepError
from engine_wire.incidents import Brief, Incident
from launcher.flags import add_flags, read_flags
from launcher.remote import Remote


def declare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.add_argument("id", nargs="?", metavar="ID", help="Show this one whole: its id, or the path of its file.")
    parser.add_argument("--incident-dir", metavar="TEXT", help="The folder to read. By default the server's default.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_flags(parser, "a running server, in place of the folder", Remote())


def _run(arguments: argparse.Namespace) -> None:
    remote, folder = read_flags(arguments, Remote), IncidentFolder(arguments.incident_dir)
    is_remote = remote != Remote()
    if is_remote and arguments.incident_dir:
        raise LockstepError("Give either --incident-dir or a server's --host and --port, not both.")
    if arguments.id == "":
        raise LockstepError("The incident's id is empty. Leave it out to list them.")
    found: Incident | list[Brief]
    if arguments.id is None:
        found = remote.get("/incidents", list[Brief]) if is_remote else _list(folder, bool(arguments.incident_dir))
    elif os.path.isfile(arguments.id):
        found = read_incident(Path(arguments.id))
    elif is_remote:
        found = remote.get(f"/incidents/{urllib.parse.quote(arguments.id, safe='')}", Incident)
    elif os.path.exists(path := folder.path / f"{arguments.id.removesuffix('.json')}.json"):
        found = read_incident(path)
    else:
        raise LockstepError(f"There is no incident {arguments.id} in {folder.path}. `lockstep incidents` lists them.")

    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode())
    elif found:
        Console().print(_render(found) if isinstance(found, list) else incident_report(found))
    else:
        print("No incidents." if is_remote else f"No incidents in {folder.path}. See --incident-dir and --port.")


def _list(folder: IncidentFolder, must_exist: bool) -> list[Brief]:
    try:
        paths = folder.files() if must_exist or folder.path.exists() else []
    except OSError as error:
        raise LockstepError(f"Cannot read {folder.path}: {error.strerror}.") from None
    briefs = []
    for path in paths:
        try:
            briefs.append(read_incident(path).brief())
        except LockstepError as error:
            print(f"lockstep: skipped: {error}", file=sys.stderr)
    return sorted(briefs, key=lambda brief: brief.created)


def _render(briefs: list[Brief]) -> RenderableType:
    rows = table("id (UTC)", "kind", "ranks", "summary")
    for column in rows.columns[:3]:
        column.no_wrap = True
    for brief in briefs:
        rows.add_row(*map(text, [brief.id, brief.kind, ", ".join(map(str, brief.ranks)), brief.summary]))
    return rows
