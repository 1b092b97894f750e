"""Making sure that ranks only ever load the weights that the server started with."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash

from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import WeightsId
from engine_wire.transport.reactor import Reactor

_MAX_READERS = 8


class WeightsGuard:
    """It judges the files by a hash of all their bytes, and reads them again only after some write to their inodes."""

    def __init__(self, reactor: Reactor, paths: Sequence[str], known: WeightsId) -> None:
        """With no digest in `known`, the first check adopts the files as they are."""
        self.known = known
        self._reactor = reactor
        self._paths = paths

    def check(self) -> None:
        if not self.are_unchanged():
            raise StartupError(
                f"The weights in {os.path.dirname(self._paths[0])} have changed on disk since the server started, and "
                "requests cannot go on with other ones. Start the server again."
            )

    def are_unchanged(self) -> bool:
        """Heartbeats go on while it reads. It raises StartupError if it cannot."""
        try:
            if (stamp := self._stamp()) == self.known.stamp:
                return True
            digest = self._digest()
        except OSError as error:
            path = error.filename or self._paths[0]
            raise StartupError(f"Cannot read the weights in {path}: {error.strerror}.") from None
        if self.known.digest in ("", digest):
            self.known = WeightsId(digest, stamp)
        return digest == self.known.digest

    def _stamp(self) -> str:
        """A program can set a file's size and mtime as they were, but not its ctime."""
        stats = map(os.stat, self._paths)
        fields = [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
        return xxhash.xxh3_128_hexdigest(repr(fields).encode())

    def _digest(self) -> str:
        readers = ThreadPoolExecutor(_MAX_READERS, "lockstep-hash")
        digests = [readers.submit(_file_digest, path) for path in self._paths]
        readers.shutdown(wait=False)
        self._reactor.poll_until(lambda: all(each.done() for each in digests))
        return xxhash.xxh3_128_hexdigest(b"".join(each.result() for each in digests))


def _file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
