"""Incidents: in the log, in memory and on disk. The client keeps them, because it outlives the engine."""

import os
from pathlib import Path
from typing import Any

import msgspec

from client.log import log
from engine_wire.incidents import Incident


class IncidentLog:
    def __init__(self, directory: str | None) -> None:
        state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self._directory = Path(os.path.expanduser(directory or f"{state_home}/lockstep/incidents")).absolute()
        self.incidents: list[Incident] = []

    def as_json(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(msgspec.json.encode(self.incidents), type=list[dict[str, Any]])

    def save(self, incident: Incident) -> None:
        """A disk that is full or read-only costs only the file."""
        path = self._directory / f"{incident.id}.json"
        draft = path.with_suffix(".tmp")
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.touch(mode=0o600)
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(incident)))
            draft.replace(path)
        except OSError as error:
            log.warning("Cannot write incident %s to %s: %s", incident.id, self._directory, error)
        else:
            log.info("Incident %s is in %s", incident.id, path)
