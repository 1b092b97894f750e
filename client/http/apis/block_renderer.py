"""What Responses and Messages share: a response is a list of blocks, each a thought, a text or a call."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from engine_wire.text.token_table import TokenTable

from ...parsers.events import Piece, ToolCall
from .events import Event, Finish, Tokens, Usage
from .plan import ResponsePlan
from .renderer import Json, Names, Renderer


@dataclass
class Block:
    index: int
    first: Piece
    texts: list[str] = field(default_factory=list)  # of a call, its arguments

    def is_continued_by(self, piece: Piece) -> bool:
        return piece.id is None if isinstance(piece, ToolCall) else type(piece) is type(self.first)


class BlockRenderer(Renderer):
    """One block is open at a time. A whole response takes the same steps, and drops their chunks."""

    names_events = True

    def __init__(self, plan: ResponsePlan, table: TokenTable, names: Names) -> None:
        super().__init__(plan, table, names)
        self.finished: list[Json] = []  # `close` adds each block
        self.finish: Finish | None = None
        self._open: Block | None = None

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def close(self, block: Block, text: str, *, is_cut: bool) -> list[Json]: ...

    def note(self, tokens: Tokens) -> None:
        """Take tokens, before the blocks take their text."""

    def push(self, index: int, events: Iterable[Event], usage: Usage) -> list[Json]:
        return [chunk for event in events for chunk in self._take(event)]

    def add(self, index: int, events: Iterable[Event]) -> None:
        for event in events:
            self._take(event)

    def _take(self, event: Event) -> list[Json]:
        if isinstance(event, Tokens):
            self.note(event)
            return []
        if isinstance(event, Finish):
            self.finish = event
            is_call = self._open is not None and isinstance(self._open.first, ToolCall)
            return self._close(is_cut=event.is_call_cut if is_call else event.reason not in ("stop", "tool_calls"))
        chunks = []
        if self._open is None or not self._open.is_continued_by(event):
            chunks += self._close(is_cut=False)
            self._open = Block(len(self.finished), event)
            chunks += self.open(self._open)
        if text := event.arguments if isinstance(event, ToolCall) else event.text:
            self._open.texts.append(text)
            chunks += self.extend(self._open, text)
        return chunks

    def _close(self, *, is_cut: bool) -> list[Json]:
        block, self._open = self._open, None
        return self.close(block, "".join(block.texts), is_cut=is_cut) if block else []
