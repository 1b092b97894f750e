"""A temporary child process of a command, killed and reaped with all its descendants."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from engine_wire.system.processes import adopt_orphans, spawn

_REAP_TIMEOUT_S = 10.0  # a process that is stuck in the kernel may take longer, but never runs again
_POLL_S = 0.01


@contextlib.contextmanager
def only_child(module: str, launch: Struct, fds: Sequence[int]) -> Iterator[subprocess.Popen[bytes]]:
    """Spawn a child for the `with` block. Use it only on the main thread of a process with no other children."""
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    child = spawn(module, launch, fds=fds)
    try:
        yield child
    finally:
        child.kill()
        signal.signal(signal.SIGTERM, handler)
        deadline = time.monotonic() + _REAP_TIMEOUT_S
        with contextlib.suppress(ChildProcessError):  # none is left
            while time.monotonic() < deadline:
                if child.poll() is None or not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(_POLL_S)
