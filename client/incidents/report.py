"""Renders an incident or a set of stacks as text, for the log and the command line."""

import io
import time
from collections.abc import Collection, Iterable, Mapping

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from engine_wire.faults.incidents import Incident
from engine_wire.system.processes import describe_exit
from engine_wire.system.stacks import main_thread

_STATES = {"R": "running", "S": "sleeping", "D": "in the kernel", "T": "stopped", "t": "traced", "Z": "ending"}
_MAX_REQUESTS = 8
_LOG_WIDTH = 120


def text(value: object, style: str = "") -> Text:
    """Return plain text with no markup or escape codes, since an error may quote a caller's input."""
    return Text("".join(each if each.isprintable() or each == "\n" else " " for each in str(value)), style)


def table(*headings: str) -> Table:
    return Table(*(Column(each, overflow="fold") for each in headings), box=None, header_style="bold", pad_edge=False)


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def incident_report(incident: Incident) -> RenderableType:
    title = f"Incident {incident.id}: {incident.kind} in epoch {incident.epoch}, at {moment(incident.created)}"
    sections: list[RenderableType] = [text(incident.summary)]
    if incident.progress:
        sections.append(_ranks(incident))
    if incident.requests:
        sections.append(_requests(incident))
    elif incident.http_ids:
        sections.append(text(f"X-Request-Id: {', '.join(incident.http_ids)}"))
    if incident.stacks:
        sections.append(grouped_stacks(incident.stacks, incident.ranks))
    if incident.engine_stack:
        owner = "The lost process" if incident.kind.startswith("http_") else "The engine"
        sections.append(_stack(owner, main_thread(incident.engine_stack), highlight=True))
    if incident.timeline:
        sections.append(text("\n".join(f"{event.after_s:+7.2f} s  {event.text}" for event in incident.timeline)))
    return Group(text(title, "bold"), *(Padding(section, (1, 0, 0, 2)) for section in sections))


def grouped_stacks(stacks: Mapping[int, str], culprits: Collection[int] = ()) -> RenderableType:
    """Render each distinct stack once: the culprits' first, then the rarest."""
    groups: dict[tuple[bool, str], list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault((rank in culprits, main_thread(stack)), []).append(rank)
    most = max(map(len, groups.values()), default=0)
    return Group(
        *(
            _stack(_name(ranks), frames, highlight=is_culprit or (not culprits and len(ranks) < most))
            for (is_culprit, frames), ranks in sorted(groups.items(), key=lambda item: (not item[0][0], len(item[1])))
        )
    )


def as_plain_text(report: RenderableType) -> str:
    console = Console(file=(file := io.StringIO()), width=_LOG_WIDTH, color_system=None, force_jupyter=False)
    console.print(report)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _stack(owner: str, frames: str, *, highlight: bool) -> RenderableType:
    return Group(text(f"{owner}:", "bold red" if highlight else "bold"), Padding(text(frames), (0, 0, 0, 2)))


def _name(ranks: Iterable[int]) -> str:
    listed = ", ".join(map(str, ranks))
    return f"Ranks {listed}" if "," in listed else f"Rank {listed}"


def _ranks(incident: Incident) -> Table:
    hosts = ["host"] if len(set(incident.hosts.values())) > 1 else []
    ranks = table("rank", "pid", "process", "step", "phase", "layer", "collective", "last heartbeat", *hosts)
    for rank in sorted(incident.progress, key=lambda rank: (rank not in incident.ranks, rank)):
        progress, process = incident.progress[rank], incident.processes.get(rank)
        state = _STATES.get(process.state, process.state) if process else ""
        if process and process.exit_code is not None:
            state = describe_exit(process.exit_code).removeprefix("was ")
        place = f"{'in' if progress.in_collective else 'after'} {progress.collective} {progress.entered:,}"
        age_s = incident.heartbeat_ages_s.get(rank)
        cells = [rank, process.pid if process else "", state, f"{progress.step:,}", progress.phase, progress.layer]
        cells += [place if progress.entered else "none", "" if age_s is None else f"{age_s:.1f} s ago"]
        cells += [incident.hosts.get(rank, "")] * len(hosts)
        ranks.add_row(*map(text, cells), style="bold red" if rank in incident.ranks else None)
    return ranks


def _requests(incident: Incident) -> Table:
    has_http_ids = any(each.http_id for each in incident.requests)
    requests = table("request", "from position", "tokens", *["X-Request-Id"] * has_http_ids)
    for request in incident.requests[-_MAX_REQUESTS:]:
        work = f"{max(request.end, 0) - max(request.start, 0):,}"
        if request.num_images:
            work += f" and {request.num_images} image{'s' * (request.num_images > 1)}"
        name = request.request_id + (f", choice {request.choice}" if request.choice else "")
        cells = [name, f"{max(request.start, 0):,}", work, *[request.http_id or ""] * has_http_ids]
        requests.add_row(*map(text, cells))
    if len(incident.requests) > _MAX_REQUESTS:
        requests.add_row(f"and {len(incident.requests) - _MAX_REQUESTS:,} more")
    return requests
