"""Stores incidents in memory, on disk and in the log. The client keeps them because it outlives the engine."""

import contextlib
import functools
import importlib.metadata
import platform
from dataclasses import dataclass

import msgspec

from engine_wire.faults.incidents import Incident

from ..background import BackgroundWriter
from ..telemetry.log import log, origin
from .files import MAX_FILES, IncidentFolder
from .report import as_plain_text, incident_report

_PACKAGES = ("lockstep-engine", "torch", "triton", "numba", "numpy", "transformers", "pyzmq", "msgspec")
MAX_RECORDED_TOKENS = 2**21  # with --record-prompts, one incident may hold every context


class IncidentStore:
    """The recent incidents. Only the I/O thread records; any thread may read."""

    def __init__(self, directory: str | None) -> None:
        self.disk = BackgroundWriter("lockstep-disk")  # a stuck disk must not delay a recovery
        self._unwritten: dict[str, Incident] = {}  # the latest version of each
        self._folder = IncidentFolder(directory)
        self._incidents: dict[str, Incident] = {}
        self._num_tokens = 0
        self.disk.do(_versions)  # slow, so fill the cache before a recovery needs it

    def all(self) -> list[Incident]:
        """Return the incidents, oldest first."""
        return list(self._incidents.values())

    def find(self, incident_id: str) -> Incident | None:
        return self._incidents.get(incident_id)

    def record(self, incident: Incident, *, is_quiet: bool) -> Incident:
        """Add or update an incident, and return it with package versions. Log its report unless `is_quiet`."""
        before = self._incidents.get(incident.id)
        self._incidents[incident.id] = incident = msgspec.structs.replace(incident, versions=_versions())
        self._num_tokens += _count_tokens(incident) - (_count_tokens(before) if before else 0)
        while len(self._incidents) > (1 if self._num_tokens > MAX_RECORDED_TOKENS else MAX_FILES):
            self._num_tokens -= _count_tokens(self._incidents.pop(next(iter(self._incidents))))
        if not is_quiet:
            _log_report(incident, before)
        self._unwritten[incident.id] = incident
        for oldest in list(self._unwritten)[:-MAX_FILES]:  # behind a stuck disk; the folder would not keep it either
            self._unwritten.pop(oldest, None)
        self.disk.do(functools.partial(self._write, incident.id, is_new=before is None))
        return incident

    def _write(self, incident_id: str, *, is_new: bool) -> None:
        if (incident := self._unwritten.pop(incident_id, None)) is None:
            return
        about = origin(ranks=incident.ranks, incident=incident.id)
        try:
            path = self._folder.write(incident)
        except OSError as error:
            log.warning("Cannot write incident %s to %s: %s", incident.id, self._folder.path, error, extra=about)
        else:
            if is_new:
                log.info("Incident %s is in %s", incident.id, path, extra=about)


@dataclass
class _LazyReport:
    """A log message that is rendered when it is written, not during the recovery."""

    incident: Incident

    def __str__(self) -> str:
        return as_plain_text(incident_report(self.incident))


def _log_report(incident: Incident, before: Incident | None) -> None:
    about = origin(ranks=incident.ranks, incident=incident.id)
    if before is None:
        log.warning(_LazyReport(incident), extra=about)
    elif ending := incident.summary.removeprefix(before.summary):
        log.warning("Incident %s:%s", incident.id, ending, extra=about)


def _count_tokens(incident: Incident) -> int:
    return sum(len(request.token_ids or ()) for request in incident.requests)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "linux": platform.release(), "machine": platform.machine()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
