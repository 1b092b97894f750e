"""`lockstep status`: a running server's ranks."""

import argparse
import time

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live

from client.incidents.report import grouped_stacks, moment, table, text
from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import IncidentSummary
from engine_wire.messages.status import Status
from launcher.flags import add_flags, read_flags
from launcher.remote import Remote

_WATCH_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.add_argument("--watch", action="store_true", help="Refresh every second, until Ctrl-C.")
    parser.add_argument("--stacks", action="store_true", help="Add each rank's Python stack.")
    parser.add_argument("--json", action="store_true", help="Print JSON: with --watch, a line each time.")
    add_flags(parser, "the running server", Remote())


def _run(arguments: argparse.Namespace) -> None:
    remote, console = read_flags(arguments, Remote), Console()

    def view() -> RenderableType:
        stacks = remote.get("/stacks", dict[int, str]) if arguments.stacks else {}
        status = remote.get("/status", Status)
        if arguments.json:
            fields = msgspec.to_builtins(status) | ({"stacks": stacks} if arguments.stacks else {})
            return text(msgspec.json.encode(fields).decode())
        return _render(status, remote.get("/incidents", list[IncidentSummary]), stacks)

    def next_view() -> RenderableType:
        time.sleep(_WATCH_S)
        try:
            return view()
        except LockstepError as error:  # it may be restarting, which is worth watching
            return text(msgspec.json.encode({"error": str(error)}).decode() if arguments.json else error, "red")

    first = view()
    if arguments.watch and console.is_terminal and not arguments.json:
        with Live(first, console=console, auto_refresh=False) as live:
            while True:
                live.update(next_view(), refresh=True)
    console.print(first, soft_wrap=arguments.json)
    while arguments.watch:
        console.print(next_view(), soft_wrap=arguments.json)


def _render(status: Status, incidents: list[IncidentSummary], stacks: dict[int, str]) -> RenderableType:
    requests, kv = status.requests, status.kv
    state = text(status.state, "bold green" if status.state == "serving" else "bold red")
    parts: list[RenderableType] = [
        state + text(f": epoch {status.epoch}, step {status.step:,}, engine pid {status.engine.pid or 'none'}"),
        text(
            f"requests: {requests.running:,} running, {requests.waiting:,} waiting, {requests.swapped:,} swapped; "
            f"preemptions: {requests.preemptions:,}"
        ),
        text(f"KV cache: {kv.used_blocks:,} of {kv.total_blocks:,} blocks in use\n"),
    ]
    ranks = table("rank", "pid", "host", "step", "phase", "layer")
    for rank in status.ranks:
        ranks.add_row(*map(text, [rank.rank, rank.pid, rank.host, f"{rank.step:,}", rank.phase, rank.layer]))
    parts.append(ranks)
    if incidents:
        last = incidents[-1]
        heading = f"\nincidents: {len(incidents):,}; the last is {last.id}, at {moment(last.created)}"
        parts += [text(heading), text(last.summary)]
    if stacks:
        parts += ["", grouped_stacks(stacks)]
    return Group(*parts)
