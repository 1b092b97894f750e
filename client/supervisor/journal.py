"""Every unfinished request, with its seed and its tokens so far: all that an engine needs to go on with it."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from engine_wire.errors import InvalidRequestError, LockstepError
from engine_wire.messages.client_messages import FinishReason, Output, Request
from engine_wire.messages.row_results import SequenceState
from engine_wire.model.lora import AdapterRef

Event = Output | LockstepError
Sink = Callable[[Event], None]  # must not block or raise

_LOST_REPORTS = 16  # at most so many of its last steps are taken to go unreported when an engine dies


class JournalObserver(Protocol):
    def opened(self, request: Request) -> None: ...

    def produced(self, output: Output) -> None: ...

    def closed(self, request_id: str, reason: str) -> None: ...


def pixel_bytes_of(request: Request) -> int:
    return sum(len(image.pixels) for image in request.images)


def _outgrown_error(request: Request, num_blocks: int) -> InvalidRequestError:
    field = request.params.width_field if request.params.width > 1 else "max_tokens"
    return InvalidRequestError(
        f"The request no longer fits: in a recovery, the KV cache shrank from {request.num_cache_blocks} blocks to "
        f"{num_blocks}. Send it again with a lower {field}, or a shorter prompt.",
        field,
    )


@dataclass
class _Search:
    """A beam search starts over in each engine, so that it moves proves little. If it is what kills engines, it does
    so at one length, and only after that has happened twice must it get past there to be cleared."""

    length: int = 0
    length_at_loss: int | None = None
    length_to_pass: int = 0

    def mark(self) -> None:
        is_repeat = self.length_at_loss is not None and abs(self.length - self.length_at_loss) <= _LOST_REPORTS
        self.length_to_pass = self.length + _LOST_REPORTS if is_repeat else 0
        self.length, self.length_at_loss = 0, self.length


@dataclass
class _Entry:
    request: Request
    sink: Sink
    unfinished: dict[int, list[int]]  # the tokens of each such choice
    states: dict[int, SequenceState] = field(default_factory=dict)
    num_scores: int = 0
    unmoved: set[int] = field(default_factory=set)  # choices with no output since `mark`
    search: _Search = field(default_factory=_Search)


class Journal:
    """Each request leaves exactly once, and its sink hears of that. Only one thread may change it."""

    def __init__(self, observer: JournalObserver | None = None) -> None:
        self._observer = observer
        self.num_left = self.pixel_bytes_left = 0  # of the requests that have left
        self._entries: dict[str, _Entry] = {}
        self._deadlines: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def __iter__(self) -> Iterator[str]:
        """Oldest first."""
        return iter(self._entries)

    def open(self, request: Request, sink: Sink) -> None:
        params = request.params
        self._entries[request.request_id] = _Entry(request, sink, {n: [] for n in range(params.num_engine_choices)})
        if self._observer:
            self._observer.opened(request)
        if params.deadline_s:
            self._deadlines[request.request_id] = time.monotonic() + params.deadline_s

    def adapter_of(self, request_id: str) -> AdapterRef | None:
        return self._entries[request_id].request.adapter

    def length_of(self, request_id: str) -> int:
        """Return the tokens in its longest unfinished choice, prompt included."""
        entry = self._entries[request_id]
        return len(entry.request.prompt_token_ids) + max(entry.search.length, *map(len, entry.unfinished.values()))

    def overdue(self) -> list[str]:
        now = time.monotonic()
        return [request_id for request_id, deadline in self._deadlines.items() if deadline <= now]

    def resumed(self, request_id: str) -> Request:
        """The request, to go on from where it is."""
        entry = self._entries[request_id]
        unfinished = {choice: tuple(token_ids) for choice, token_ids in entry.unfinished.items()}
        return msgspec.structs.replace(
            entry.request, unfinished=unfinished, states=dict(entry.states), num_scores=entry.num_scores
        )

    def mark(self, request_id: str) -> None:
        """It was running when an engine was lost."""
        entry = self._entries[request_id]
        entry.unmoved = set(entry.unfinished)
        entry.search.mark()

    def record(self, output: Output) -> bool:
        """Return whether all of the request is now past the place where it was last marked."""
        entry = self._entries.get(output.request_id)
        if entry is None:  # aborted while this step ran
            return True
        if output.search_length:
            entry.search.length = output.search_length
            return output.search_length > entry.search.length_to_pass
        if output.dead_end:
            name = entry.request.params.guide_field
            self.fail(output.request_id, InvalidRequestError(f"{name} cannot be followed: {output.dead_end}", name))
            return True
        if output.outgrown_blocks:
            self.fail(output.request_id, _outgrown_error(entry.request, output.outgrown_blocks))
            return True
        if output.prompt_scores:
            entry.num_scores += len(output.prompt_scores)
            entry.sink(output)
            return not entry.unmoved
        if self._observer:
            self._observer.produced(output)
        if output.finish_reason:
            del entry.unfinished[output.choice]
        elif output.sample:
            entry.unfinished[output.choice].append(output.sample.token_id)
            if output.state is not None:
                entry.states[output.choice] = output.state
        if output.finish_reason and not entry.unfinished:
            self._remove(output.request_id, output.finish_reason)
        entry.unmoved.discard(output.choice)
        entry.sink(output)
        return not entry.unmoved

    def end(self, request_id: str, reason: FinishReason) -> None:
        for choice in list(self._entries[request_id].unfinished):
            self.record(Output(request_id, finish_reason=reason, choice=choice))

    def fail(self, request_id: str, error: LockstepError) -> None:
        self._remove(request_id, "error").sink(copy.copy(error))  # each caller's raise gives its copy a traceback

    def fail_all(self, error: LockstepError) -> None:
        for request_id in list(self._entries):
            self.fail(request_id, error)

    def _remove(self, request_id: str, reason: str) -> _Entry:
        if self._observer:
            self._observer.closed(request_id, reason)
        self.num_left += 1
        self.pixel_bytes_left += pixel_bytes_of(self._entries[request_id].request)
        self._deadlines.pop(request_id, None)
        return self._entries.pop(request_id)
