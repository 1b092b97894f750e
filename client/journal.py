"""Every unfinished request, with its seed and its tokens so far: all that an engine needs to go on with it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from engine_wire.client_messages import Output, Request
from engine_wire.errors import LockstepError

Event = Output | LockstepError
Sink = Callable[[Event], None]  # must not block or raise


@dataclass
class _Entry:
    request: Request
    sink: Sink
    token_ids: list[int] = field(default_factory=list)


class Journal:
    """Each request leaves exactly once, and its sink hears of that. Only one thread may change it."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def __iter__(self) -> Iterator[str]:
        """Oldest first."""
        return iter(self._entries)

    def open(self, request: Request, sink: Sink) -> None:
        self._entries[request.request_id] = _Entry(request, sink)

    def resumed(self, request_id: str) -> Request:
        """The request, to go on from where it is."""
        entry = self._entries[request_id]
        return msgspec.structs.replace(entry.request, output_token_ids=tuple(entry.token_ids))

    def record(self, output: Output) -> None:
        entry = self._entries.get(output.request_id)
        if entry is None:  # aborted while this step ran
            return
        if output.sample:
            entry.token_ids.append(output.sample.token_id)
        if output.finish_reason:
            del self._entries[output.request_id]
        entry.sink(output)

    def fail(self, request_id: str, error: LockstepError) -> None:
        self._entries.pop(request_id).sink(copy.copy(error))  # each caller's raise gives its copy a traceback

    def fail_all(self, error: LockstepError) -> None:
        for request_id in list(self._entries):
            self.fail(request_id, error)
