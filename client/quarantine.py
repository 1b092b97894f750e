"""Requests that were found guilty lately. Callers retry, and each try would pause everyone else again."""

import time

from engine_wire.client_messages import Request
from engine_wire.errors import RequestFailedError
from engine_wire.incidents import Incident

QUARANTINE_S = 600.0
_MAX_ENTRIES = 4096


class Quarantine:
    """One thread adds, and any may check."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[float, Incident]] = {}

    def add(self, request: Request, incident: Incident) -> None:
        self._entries.pop(request.digest, None)
        self._entries[request.digest] = (time.monotonic() + QUARANTINE_S, incident)
        while len(self._entries) > _MAX_ENTRIES or next(iter(self._entries.values()))[0] < time.monotonic():
            del self._entries[next(iter(self._entries))]

    def check(self, request: Request) -> None:
        if (entry := self._entries.get(request.digest)) and (left_s := entry[0] - time.monotonic()) > 0:
            _, incident = entry
            message = f"The same request failed before (incident {incident.id}). It is refused for {left_s:.0f} s more."
            raise RequestFailedError(message, incident=incident)
