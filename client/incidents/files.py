"""Reads and writes incident files, in a folder that is private and bounded in size."""

import codecs
import contextlib
import os
import re
import tempfile
from pathlib import Path

import msgspec

from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import FORMAT_VERSION, Incident

MAX_FILES = 1000
MAX_BYTES = 64 * 2**20
_OUR_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}\.(json|\w+\.tmp)")  # the second is left if a writer is killed


class _Version(msgspec.Struct):
    format_version: int


class IncidentFolder:
    def __init__(self, directory: str | None) -> None:
        state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.path = Path(os.path.expanduser(directory or f"{state_home}/lockstep/incidents")).absolute()

    def files(self) -> list[Path]:
        """List the incident files, oldest first (to the second)."""
        return [path for path in self._ours() if path.suffix == ".json"]

    def write(self, incident: Incident) -> Path:
        """Write the file atomically, deleting the oldest to make room. Raise OSError on failure."""
        data = msgspec.json.format(msgspec.json.encode(incident))
        path = self.path / f"{incident.id}.json"
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._make_room(path, len(data))
        fd, draft = tempfile.mkstemp(".tmp", f"{incident.id}.", self.path)
        try:
            with open(fd, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(fd)
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise
        return path

    def _ours(self) -> list[Path]:
        """List Lockstep's files, from any server. The folder may hold other things too."""
        return sorted(path for path in self.path.iterdir() if _OUR_NAME.fullmatch(path.name))

    def _make_room(self, new: Path, num_bytes: int) -> None:
        newest_first = [path for path in reversed(self._ours()) if path != new]
        for num_files, path in enumerate(newest_first, 2):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                num_bytes += path.stat().st_size
                if num_files > MAX_FILES or num_bytes > MAX_BYTES:
                    path.unlink()


def read_incident(path: Path) -> Incident:
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (version := msgspec.json.decode(data, type=_Version).format_version) > FORMAT_VERSION:
            raise LockstepError(
                f"{path} has format {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return msgspec.json.decode(data, type=Incident)
    except OSError as error:
        raise LockstepError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LockstepError(f"{path} is not an incident file: {error}") from None
