"""The journal: every unfinished request with its seed and tokens so far, from which a new engine resumes it."""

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

_LOST_REPORTS = 16  # the most steps that are assumed to go unreported when an engine dies


class JournalObserver(Protocol):
    def opened(self, request: Request) -> None: ...

    def produced(self, output: Output) -> None: ...

    def closed(self, request_id: str, reason: str) -> None: ...


def pixel_bytes_of(request: Request) -> int:
    return sum(len(image.pixels) for image in request.images)


def _error_of(request: Request, output: Output) -> InvalidRequestError | None:
    if output.grammar_error:
        name = request.params.guide_field
        return InvalidRequestError(f"{name} cannot be followed: {output.grammar_error}", name)
    if output.shrunk_cache_blocks:
        name = request.params.num_sequences_field if request.params.num_sequences > 1 else "max_tokens"
        return InvalidRequestError(
            f"The request no longer fits: in a recovery, the KV cache shrank from {request.num_cache_blocks} blocks to "
            f"{output.shrunk_cache_blocks}. Send it again with a lower {name}, or a shorter prompt.",
            name,
        )
    return None


@dataclass
class _BeamProgress:
    """How far a beam search has come. It starts over in each engine, so that it advances proves little."""

    length: int = 0
    length_at_loss: int | None = None

    def on_engine_lost(self) -> int:
        """Return the length that clears it as a suspect: 1, unless two engines have died at about one length."""
        is_repeat = self.length_at_loss is not None and abs(self.length - self.length_at_loss) <= _LOST_REPORTS
        self.length, self.length_at_loss = 0, self.length
        return 1 + (self.length_at_loss + _LOST_REPORTS if is_repeat else 0)


@dataclass
class _Entry:
    request: Request
    sink: Sink
    unfinished: dict[int, list[int]]  # by choice, the tokens so far
    states: dict[int, SequenceState] = field(default_factory=dict)
    num_prompt_logprobs: int = 0
    search: _BeamProgress = field(default_factory=_BeamProgress)


class Journal:
    """Each request leaves exactly once, and its sink hears of that. Only one thread may change it."""

    def __init__(self, observer: JournalObserver | None = None) -> None:
        self._observer = observer
        self.num_removed = self.pixel_bytes_removed = 0  # of the requests that have left
        self._entries: dict[str, _Entry] = {}
        self._deadlines: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def __iter__(self) -> Iterator[str]:
        """Yield the request ids, oldest first."""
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
        """Return the request with its tokens so far, for an engine to continue."""
        entry = self._entries[request_id]
        unfinished = {choice: tuple(token_ids) for choice, token_ids in entry.unfinished.items()}
        return msgspec.structs.replace(
            entry.request,
            unfinished=unfinished,
            states=dict(entry.states),
            num_prompt_logprobs=entry.num_prompt_logprobs,
        )

    def on_engine_lost(self, request_id: str) -> dict[int, int]:
        """Return, by choice, the position that a request in the lost engine must compute to be cleared."""
        entry = self._entries[request_id]
        prompt_len = len(entry.request.prompt_token_ids)
        if entry.request.params.use_beam_search:
            return {0: prompt_len + entry.search.on_engine_lost()}
        return {choice: prompt_len + len(token_ids) for choice, token_ids in entry.unfinished.items()}

    def record(self, output: Output) -> int:
        """Store an output and pass it to the sink. Return the position that it shows its choice to have computed."""
        entry = self._entries[output.request_id]
        position = len(entry.request.prompt_token_ids)
        if output.search_length:
            entry.search.length = output.search_length
            return position + output.search_length
        if error := _error_of(entry.request, output):
            self.fail(output.request_id, error)
            return 0
        if output.prompt_logprobs:
            entry.num_prompt_logprobs += len(output.prompt_logprobs)
            entry.sink(output)
            return 0
        if self._observer:
            self._observer.produced(output)
        position += len(entry.unfinished[output.choice])
        if output.finish_reason:
            del entry.unfinished[output.choice]
            if not entry.unfinished:
                self._remove(output.request_id, output.finish_reason)
        elif output.sample:
            entry.unfinished[output.choice].append(output.sample.token_id)
            if output.state:
                entry.states[output.choice] = output.state
        entry.sink(output)
        return position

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
        self.num_removed += 1
        self.pixel_bytes_removed += pixel_bytes_of(self._entries[request_id].request)
        self._deadlines.pop(request_id, None)
        return self._entries.pop(request_id)
