"""`lockstep incidents`: past incidents, from their folder or from a running server."""

import argparse
import os
import sys
import urllib.parse
from pathlib import Path

from rich.console import Console, RenderableType

from client.incidents.files import IncidentFolder, read_incident
from client.incidents.report import incident_report, table, text
from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import Incident, IncidentSummary
from launcher.export import save_page
from launcher.flags import add_flags, read_flags
from launcher.output import add_json_flag, print_json
from launcher.remote import Remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.add_argument("id", nargs="?", metavar="ID", help="Show this one in full: its id, or the path of its file.")
    parser.add_argument(
        "--html",
        nargs="?",
        const=True,
        metavar="FILE",
        help="Write it as a standalone web page, for a bug report: to ID.html, to FILE, or with - to stdout.",
    )
    add_source_arguments(parser)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--incident-dir", metavar="TEXT", help="The folder to read. By default the server's default.")
    add_json_flag(parser)
    add_flags(parser, "a running server, in place of the folder", Remote())


def find(arguments: argparse.Namespace) -> Incident:
    source = _source(arguments)
    if not arguments.id:
        raise LockstepError("The incident's id is empty. `lockstep incidents` lists them.")
    if os.path.isfile(arguments.id):
        return read_incident(Path(arguments.id))
    if isinstance(source, Remote):
        return source.get(f"/incidents/{urllib.parse.quote(arguments.id, safe='')}", Incident)
    if os.path.exists(path := source.path / f"{arguments.id.removesuffix('.json')}.json"):
        return read_incident(path)
    raise LockstepError(f"There is no incident {arguments.id} in {source.path}. `lockstep incidents` lists them.")


def _source(arguments: argparse.Namespace) -> Remote | IncidentFolder:
    remote = read_flags(arguments, Remote)
    if remote == Remote():
        return IncidentFolder(arguments.incident_dir)
    if arguments.incident_dir:
        raise LockstepError("Give either --incident-dir or a server's --host and --port, not both.")
    return remote


def _run(arguments: argparse.Namespace) -> None:
    if arguments.html is None:
        _show(arguments)
    elif arguments.id is None:
        raise LockstepError("--html needs an id before it: `lockstep incidents ID --html`. Leave it out to list them.")
    elif arguments.json:
        raise LockstepError("Give either --html or --json, not both.")
    else:
        save_page(find(arguments), None if arguments.html is True else arguments.html)


def _show(arguments: argparse.Namespace) -> None:
    source = _source(arguments)
    found: Incident | list[IncidentSummary]
    if arguments.id is not None:
        found = find(arguments)
    elif isinstance(source, Remote):
        found = source.get("/incidents", list[IncidentSummary])
    else:
        found = _list(source, must_exist=bool(arguments.incident_dir))

    if arguments.json:
        print_json(found)
    elif found:
        Console().print(_render(found) if isinstance(found, list) else incident_report(found))
    elif isinstance(source, Remote):
        print("No incidents.")
    else:
        print(f"No incidents in {source.path}. See --incident-dir and --port.")


def _list(folder: IncidentFolder, must_exist: bool) -> list[IncidentSummary]:
    try:
        paths = folder.files() if must_exist or folder.path.exists() else []
    except OSError as error:
        raise LockstepError(f"Cannot read {folder.path}: {error.strerror}.") from None
    summaries = []
    for path in paths:
        try:
            summaries.append(read_incident(path).brief())
        except LockstepError as error:
            print(f"lockstep: skipped: {error}", file=sys.stderr)
    return sorted(summaries, key=lambda each: each.created)


def _render(summaries: list[IncidentSummary]) -> RenderableType:
    rows = table("id (UTC)", "kind", "ranks", "summary")
    for column in rows.columns[:3]:
        column.no_wrap = True
    for each in summaries:
        rows.add_row(*map(text, [each.id, each.kind, ", ".join(map(str, each.ranks)), each.summary]))
    return rows
