"""The Python API's link to the grammar checker, which is started at the first constraint and restarted if it dies."""

import contextlib
import functools
import queue
import socket
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from io import BufferedRWPair
from typing import Any

import msgspec

from engine_wire.errors import InvalidRequestError, QueueFullError, UnavailableError
from engine_wire.model.spec import ModelSpec
from engine_wire.system.processes import spawn

from ...background import start_thread

MAX_COMPILE_S = 1.0  # of CPU time. A rank compiles again, inside a step.
MAX_SEARCH_S = 4.0  # of CPU time, for finding the keywords of a request's schemas that cannot be enforced

_REPLY_TIMEOUT_S = 15.0
_QUEUE_TIMEOUT_S = 10.0
_CLOSE_TIMEOUT_S = 2.0
NUM_CACHED = 32


class CompileResult(msgspec.Struct, frozen=True):
    grammar: str | None = None
    problem: str = ""
    param: str | None = None  # the field at fault, if it is not the constraint's own
    has_crashed: bool = False  # the child died, or timed out
    num_bytes: int = 0  # the memory that it took beyond an ordinary grammar's, which a rank takes for each request

    def grammar_of(self, field: str) -> str:
        """Return the grammar, or raise the error of the constraint in `field`."""
        if self.grammar is None:
            param = self.param or field
            raise InvalidRequestError(f"{param} cannot be compiled: {self.problem}", param)
        return self.grammar


class RuleSchema(msgspec.Struct, frozen=True):
    schema: dict[str, Any]
    is_strict: bool = False
    tool: str | None = None  # the tool whose arguments it describes
    call_format: str | None = None  # the name of the format in which they are written, or None for JSON
    control_ids: dict[str, int] = {}  # of that format's markup


class SchemaGrammar(msgspec.Struct, frozen=True):
    """Lark rules, plus named rules that the checker generates from JSON schemas."""

    rules: list[str]
    schemas: dict[str, RuleSchema]

    def as_guide(self) -> str:
        """Encode it as a value for guided_grammar. This is JSON, and no Lark or GBNF grammar starts with a brace."""
        return msgspec.json.encode(self).decode()


class GrammarLink:
    """Thread-safe. One dedicated thread talks to the checker, since a child dies with the thread that spawned it."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._queries: queue.SimpleQueue[tuple[bytes, Future[CompileResult]] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._compile_in_child = functools.lru_cache(NUM_CACHED)(self._ask)
        self._ended = start_thread(self._serve)

    def compile(self, field: str, guide: Any, *, is_strict: bool = False) -> str:
        return self._compile_in_child(msgspec.json.encode((field, guide, is_strict)) + b"\n").grammar_of(field)

    def close(self) -> None:
        self._is_closed = True
        self._queries.put(None)
        with contextlib.suppress(TimeoutError):
            self._ended.result(_CLOSE_TIMEOUT_S)

    def _ask(self, query: bytes) -> CompileResult:
        reply: Future[CompileResult] = Future()
        self._queries.put((query, reply))
        either: list[Future[Any]] = [reply, self._ended]
        if not wait(either, _QUEUE_TIMEOUT_S, FIRST_COMPLETED).done and reply.cancel():
            raise QueueFullError(f"Other constraints kept this one waiting for {_QUEUE_TIMEOUT_S:g} s. Try again soon.")
        wait(either, return_when=FIRST_COMPLETED)
        if not reply.done():
            raise UnavailableError("The engine is closed.")
        return reply.result()

    def _serve(self) -> None:
        with contextlib.ExitStack() as stack:
            link = None
            while not self._is_closed and (work := self._queries.get()):
                query, reply = work
                if not reply.set_running_or_notify_cancel():
                    continue
                for is_last_try in (False, True):
                    try:
                        link = link or stack.enter_context(self._checker())
                        link.write(query)
                        link.flush()
                        reply.set_result(msgspec.json.decode(link.readline(), type=CompileResult))
                        break
                    except (OSError, msgspec.DecodeError) as error:
                        stack.close()
                        link = None
                        if is_last_try:
                            reply.set_exception(UnavailableError(f"The grammar checker does not answer: {error}"))

    @contextlib.contextmanager
    def _checker(self) -> Iterator[BufferedRWPair]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                fds = [self._spec.tokenizer_fd]
                process = spawn("client.inputs.grammar.checker", self._spec, stdin=theirs.fileno(), fds=fds)
            ours.settimeout(_REPLY_TIMEOUT_S)
            link = ours.makefile("rwb")
            try:
                yield link
            finally:
                process.kill()
                process.wait()
                with contextlib.suppress(OSError):
                    link.close()
