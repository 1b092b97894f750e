"""Python stacks of other processes, read from outside: it works on one that is stopped or holds the GIL."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from contextlib import ExitStack

from engine_wire.reactor import Reactor

_TIMEOUT_S = 0.5  # callers are waiting for the verdict


def take_stacks(reactor: Reactor, pids: Mapping[int, int]) -> dict[int, str]:
    """Text for each key of `pids`: the stack, or why it could not be read."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    py_spy = shutil.which("py-spy", path=search_path) or "py-spy"
    with ExitStack() as cleanup:
        dumps = {}
        try:
            for key, pid in pids.items():
                output = cleanup.enter_context(open(os.memfd_create("stack"), "rb"))
                command = [py_spy, "dump", "--nonblocking", "--pid", str(pid)]
                process = cleanup.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
                cleanup.callback(process.kill)
                dumps[key] = (process, output)
        except OSError as error:
            return dict.fromkeys(pids, f"No stack: {error}")
        reactor.run_until(lambda: all(process.poll() is not None for process, _ in dumps.values()), _TIMEOUT_S)
        texts = {key: os.pread(output.fileno(), 65_536, 0) for key, (_, output) in dumps.items()}
    return {key: text.decode(errors="replace").strip() or "No stack: py-spy timed out" for key, text in texts.items()}
