"""Stack dumps of other Python processes, including one that is stopped, holds the GIL, or has crashed.

py-spy reads a stack from outside. Where ptrace is denied, the process writes its own, from a signal handler, to a memfd
that its parent holds. It does the same when it crashes.
"""

import contextlib
import faulthandler
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import textwrap
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from engine_wire.system.processes import allow_tracing_by, process_state
from engine_wire.transport.reactor import Reactor

Key = TypeVar("Key")

_TIMEOUT_S = 0.5  # for each method: callers are waiting
_MAX_BYTES = 65_536
# These two match both py-spy's format and faulthandler's.
_MAIN_THREAD = re.compile(r"^(?:Thread .*MainThread|Current thread ).*\n((?:[ \t]+\S.*\n?)+)", re.MULTILINE)
_FRAME = re.compile(r'(?:\S+ \(|File ")(?P<file>.+?)(?::|", line )(?P<line>\d+)')
_CRASH = re.compile(r"^(?:Fatal Python error|Traceback \(most recent)", re.MULTILINE)


def create_stack_file() -> int:
    fd = os.memfd_create("lockstep-stack")
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # so that the parent can empty it
    return fd


def enable_stack_dumps(fd: int) -> None:
    """Let the parent dump this process's stack, by either method."""
    allow_tracing_by(os.getppid())
    faulthandler.enable(fd)
    faulthandler.register(signal.SIGUSR1, fd)


def read_text(fd: int) -> str:
    return os.pread(fd, _MAX_BYTES, 0).decode(errors="replace").strip()


def read_crash_dump(fd: int) -> str:
    """Return the traceback or fatal error that a dead process wrote."""
    text = read_text(fd)
    crash = _CRASH.search(text)
    return text[crash.start() :].partition("\nExtension modules:")[0].strip() if crash else "No stack: it left none."


def main_thread(stack: str) -> str:
    """Return the main thread's frames, innermost first, or the whole text if it is not a dump."""
    frames = _MAIN_THREAD.search(stack)
    return textwrap.dedent(frames[1]).strip() if frames else stack.strip()


def innermost_line(stack: str) -> str | None:
    """Return the main thread's location, such as `attention.py:88`."""
    frame = _FRAME.match(main_thread(stack))
    if not frame:
        return None
    parts = frame["file"].split("/")
    return f"{'/'.join(parts[-2 if parts[-1] == '__init__.py' else -1 :])}:{frame['line']}"


@dataclass(frozen=True)
class StackTarget:
    pid: int  # of a child that has not been reaped
    stack_file: int


class StackDump(Generic[Key]):
    """A stack dump in progress. It never blocks, so it can run during a step.

    With `may_wake`, a stopped process gets SIGCONT if py-spy cannot read it.
    """

    def __init__(self, reactor: Reactor, targets: Mapping[Key, StackTarget], *, may_wake: bool) -> None:
        self.stacks: dict[Key, str] = {}
        self._reactor = reactor
        self._steps = self._take(targets, may_wake)

    def is_done(self) -> bool:
        return next(self._steps, True)

    def wait(self) -> dict[Key, str]:
        self._reactor.poll_until(self.is_done)
        return self.stacks

    def _take(self, targets: Mapping[Key, StackTarget], may_wake: bool) -> Generator[bool, None, None]:
        errors = yield from self._ask_py_spy(targets)
        yield from self._ask_faulthandler({key: targets[key] for key in errors}, may_wake)
        for key, reason in errors.items():
            self.stacks[key] = read_text(targets[key].stack_file) or f"No stack: {reason}"

    def cancel(self) -> None:
        """Stop the dump. Call this before the targets are reaped or their files are closed."""
        self._steps.close()

    def _ask_py_spy(self, targets: Mapping[Key, StackTarget]) -> Generator[bool, None, dict[Key, str]]:
        """Dump with py-spy, and return an error message for each target where that failed."""
        search_path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        py_spy = shutil.which("py-spy", path=search_path) or "py-spy"
        dumps, errors, start = {}, {}, self._reactor.ticks
        with contextlib.ExitStack() as cleanup:
            for key, target in targets.items():
                try:
                    output = cleanup.enter_context(open(os.memfd_create("py-spy"), "rb"))
                    command = [py_spy, "dump", "--nonblocking", "--pid", str(target.pid)]
                    process = cleanup.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
                    cleanup.callback(process.kill)
                    dumps[key] = (process, output.fileno())
                except OSError as error:
                    errors[key] = str(error)
            while any(process.poll() is None for process, _ in dumps.values()) and not self._is_late(start):
                yield False
            for key, (process, fd) in dumps.items():
                text = read_text(fd)
                if process.poll() == 0 and "Thread" in text:
                    self.stacks[key] = text[text.index("Thread") :]  # the lines above differ for each process
                else:
                    errors[key] = text.partition("\n")[0] or "py-spy timed out"
        return errors

    def _ask_faulthandler(self, targets: Mapping[Key, StackTarget], may_wake: bool) -> Generator[bool, None, None]:
        asked, start = [], self._reactor.ticks
        for target in targets.values():
            with contextlib.suppress(OSError):  # it has ended since
                process = process_state(target.pid)
                if process.state != "Z" and (may_wake or not process.is_stopped):
                    os.ftruncate(target.stack_file, 0)
                    os.kill(target.pid, signal.SIGUSR1)
                    if process.is_stopped:
                        os.kill(target.pid, signal.SIGCONT)
                    asked.append(target.stack_file)
        # The main thread comes last, and a dump has no end marker: it is complete when it stops growing.
        before: list[str] = []
        while asked and not self._is_late(start):
            yield False
            texts = [read_text(fd) for fd in asked]
            if texts == before and all("Current thread" in text for text in texts):
                return
            before = texts

    def _is_late(self, start: int) -> bool:
        return self._reactor.seconds_since(start) > _TIMEOUT_S
