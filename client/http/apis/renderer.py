"""What an API supplies to write a response, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from engine_wire.text.token_table import TokenTable

from ...outputs.results import TokenLogprob
from ..errors import Error
from .events import Event, Usage
from .plan import ResponsePlan

Json = dict[str, Any]


class Names(NamedTuple):
    model: str
    http_id: str  # the X-Request-Id, which callers may repeat. Ids that must be unique come from the engine's.


class Renderer(ABC):
    """The writer of one response. A stream calls `start`, `push` and `end` or `fail`; else, `add` and `whole`."""

    names_events = False  # whether each event has an `event:` line with its type
    trailer = b""  # the end of a stream

    def __init__(self, plan: ResponsePlan, table: TokenTable, names: Names) -> None:
        self.plan, self.table, self.names = plan, table, names
        self.request_id, self.created = plan.prompts[0].request_id, int(time.time())

    @abstractmethod
    def start(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def push(self, index: int, events: Iterable[Event], usage: Usage) -> list[Json]:
        """Return the chunks for the next events of a choice. `usage` includes them."""

    @abstractmethod
    def end(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: Error) -> list[Json]: ...

    def keep_alive(self, silence_s: int) -> Json | None:
        """Return the event for a pause of this length, or None for a comment."""
        return None

    @abstractmethod
    def add(self, index: int, events: Iterable[Event]) -> None:
        """Take all the events of the next choice."""

    @abstractmethod
    def whole(self, usage: Usage) -> Json: ...


def openai_logprob(entry: TokenLogprob) -> Json:
    def token(each: TokenLogprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.token_bytes)}

    return token(entry) | {"top_logprobs": list(map(token, entry.top))}
