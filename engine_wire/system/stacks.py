"""Python stacks of other processes. It works on one that is stopped, holds the GIL, or has crashed.

py-spy reads a stack from outside. Where ptrace is denied, the process writes its own, from a signal
handler, to a memory file that its parent holds. It does the same when it crashes.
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
# Each of these two reads py-spy's format and faulthandler's.
_MAIN_THREAD = re.compile(r"^(?:Thread .*MainThread|Current thread ).*\n((?:[ \t]+\S.*\n?)+)", re.MULTILINE)
_FRAME = re.compile(r'(?:\S+ \(|File ")(?P<file>.+?)(?::|", line )(?P<line>\d+)')
_CRASH = re.compile(r"^(?:Fatal Python error|Traceback \(most recent)", re.MULTILINE)


def create_stack_file() -> int:
    fd = os.memfd_create("lockstep-stack")
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # so that the parent can empty it
    return fd


def offer_stack(fd: int) -> None:
    """In the child: let the parent read our stack, by either method."""
    allow_tracing_by(os.getppid())
    faulthandler.enable(fd)
    faulthandler.register(signal.SIGUSR1, fd)


def read_text(fd: int) -> str:
    return os.pread(fd, _MAX_BYTES, 0).decode(errors="replace").strip()


def read_crash_dump(fd: int) -> str:
    """What a process that has ended wrote as it did."""
    text = read_text(fd)
    crash = _CRASH.search(text)
    return text[crash.start() :].partition("\nExtension modules:")[0].strip() if crash else "No stack: it left none."


def main_thread(stack: str) -> str:
    """The frames of the thread that does the work, innermost first; or all the text, if it is no dump."""
    frames = _MAIN_THREAD.search(stack)
    return textwrap.dedent(frames[1]).strip() if frames else stack.strip()


def innermost_line(stack: str) -> str | None:
    """Where the main thread is, as in `attention.py:88`."""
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
    """Stacks on their way. It never blocks, so it can run beside a step.

    With `may_wake`, a stopped process is continued if only it can tell its stack.
    """

    def __init__(self, reactor: Reactor, subjects: Mapping[Key, StackTarget], *, may_wake: bool) -> None:
        self.stacks: dict[Key, str] = {}
        self._reactor = reactor
        self._steps = self._take(subjects, may_wake)

    def is_done(self) -> bool:
        return next(self._steps, True)

    def wait(self) -> dict[Key, str]:
        self._reactor.poll_until(self.is_done)
        return self.stacks

    def _take(self, subjects: Mapping[Key, StackTarget], may_wake: bool) -> Generator[bool, None, None]:
        complaints = yield from self._ask_py_spy(subjects)
        yield from self._ask_faulthandler({key: subjects[key] for key in complaints}, may_wake)
        for key, complaint in complaints.items():
            self.stacks[key] = read_text(subjects[key].stack_file) or f"No stack: {complaint}"

    def cancel(self) -> None:
        """Call it before the subjects are reaped, or their files closed."""
        self._steps.close()

    def _ask_py_spy(self, subjects: Mapping[Key, StackTarget]) -> Generator[bool, None, dict[Key, str]]:
        """Return why it failed, where it did."""
        search_path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        py_spy = shutil.which("py-spy", path=search_path) or "py-spy"
        dumps, complaints, start = {}, {}, self._reactor.ticks
        with contextlib.ExitStack() as cleanup:
            for key, subject in subjects.items():
                try:
                    output = cleanup.enter_context(open(os.memfd_create("py-spy"), "rb"))
                    command = [py_spy, "dump", "--nonblocking", "--pid", str(subject.pid)]
                    process = cleanup.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
                    cleanup.callback(process.kill)
                    dumps[key] = (process, output.fileno())
                except OSError as error:
                    complaints[key] = str(error)
            while any(process.poll() is None for process, _ in dumps.values()) and not self._is_late(start):
                yield False
            for key, (process, fd) in dumps.items():
                text = read_text(fd)
                if process.poll() == 0 and "Thread" in text:
                    self.stacks[key] = text[text.index("Thread") :]  # the lines above differ for each process
                else:
                    complaints[key] = text.partition("\n")[0] or "py-spy timed out"
        return complaints

    def _ask_faulthandler(self, subjects: Mapping[Key, StackTarget], may_wake: bool) -> Generator[bool, None, None]:
        asked, start = [], self._reactor.ticks
        for subject in subjects.values():
            with contextlib.suppress(OSError):  # it has ended since
                process = process_state(subject.pid)
                if process.state != "Z" and (may_wake or not process.is_stopped):
                    os.ftruncate(subject.stack_file, 0)
                    os.kill(subject.pid, signal.SIGUSR1)
                    if process.is_stopped:
                        os.kill(subject.pid, signal.SIGCONT)
                    asked.append(subject.stack_file)
        # The main thread comes last, and a stack has no end mark: it is whole when it stops growing.
        before: list[str] = []
        while asked and not self._is_late(start):
            yield False
            texts = [read_text(fd) for fd in asked]
            if texts == before and all("Current thread" in text for text in texts):
                return
            before = texts

    def _is_late(self, start: int) -> bool:
        return self._reactor.seconds_since(start) > _TIMEOUT_S
