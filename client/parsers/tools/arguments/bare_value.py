"""Finds the end of a value between tags. Nothing in it is escaped, so it may hold those very tags."""

import re
from dataclasses import dataclass

from ..output import Output
from ..scanner import MAX_GAP_CHARS, SPACE, Reading, Scanner, all_but
from ..value_types import LONGEST_WORD, ValueType

KEY = all_but('<>"\n')
_MAX_KEY_CHARS = 256
_NO_TAG = all_but("<\n")
_JSON_PART = re.compile(r'[^"\\\s]+|.', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Each argument is `first`, its key, `after_key`, its value, `closer` and `gap`. Values but strings are JSON."""

    first: str
    after_key: str
    after_json_key: str = ""  # takes the place of `after_key` for a value that is no string, if the format tells
    pad: str = ""  # on each side of a value
    closer: str
    gap: str = ""
    has_python_words: bool = False  # templates may write True, False and None


class _JsonQuotes:
    """Tracks whether a text that may be JSON ends inside a string. A stray quote does not open one."""

    def __init__(self) -> None:
        self.is_in_string = False
        self._last = ""

    def read(self, text: str) -> None:
        for part in _JSON_PART.findall(text):
            is_escaped = self.is_in_string and self._last == "\\"
            if part == "\n" or (part == '"' and not is_escaped):
                self.is_in_string = part == '"' and not self.is_in_string and self._last in ("[", "{", ",", ":")
            if is_escaped or not part.isspace():
                self._last = "" if is_escaped else part[-1]


class BareValue:
    """Reads one value. A closer ends it only if what follows could come next in a call."""

    def __init__(self, tags: Tags, scanner: Scanner, markers: tuple[str, ...], unused_keys: set[str]) -> None:
        self._tags = tags
        self._scanner = scanner
        self._markers = markers
        self._unused_keys = unused_keys
        self._is_padded = False
        self._quotes = _JsonQuotes()

    def read(self, output: Output, value_type: ValueType) -> Reading[None]:
        """Stream a string. Any other value is held until it is whole, since only then is it known to be JSON."""
        self._is_padded = bool((yield from self._scanner.accept(self._tags.pad)))
        parts: list[str] = []
        start, is_streamed = "", value_type.types == {"string"}
        output.add_arguments('"' * is_streamed)
        while part := (yield from self._next_part()):
            self._scanner.claim()
            parts.append(part)
            if not is_streamed and len(start) <= LONGEST_WORD:
                start += part[: LONGEST_WORD + 1]
                is_streamed = len(start) > LONGEST_WORD and value_type.must_be_string(start)
                output.add_arguments('"' * is_streamed)
            if is_streamed:
                output.add_to_string("".join(parts))
                parts = []
            elif start[0] in "[{" and not value_type.must_be_string(start):
                self._quotes.read(part)
        self._scanner.claim()
        if is_streamed:
            output.add_arguments('"')
        else:
            output.add_arguments(value_type.to_json("".join(parts), has_python_words=self._tags.has_python_words))

    def _next_part(self) -> Reading[str]:
        """Take some more of the value. At its end, take its closer and return ""."""
        scanner, pad, closer = self._scanner, self._tags.pad, self._tags.closer
        if text := (yield from scanner.take_some(_NO_TAG)):
            return text
        skip = len(pad) if (yield from scanner.sees(pad)) else 0
        if (yield from scanner.sees(closer, skip)):
            if (yield from self._is_followed_by_markup(skip + len(closer), needs_gap=self._is_padded and not skip)):
                scanner.take(skip + len(closer))
                return ""
        elif (skip and (yield from self._sees_next_key(skip))) or (yield from self._sees_only_markers(skip)):
            scanner.take(skip)  # the model forgot the closer
            return ""
        return scanner.take(1)

    def _is_followed_by_markup(self, skip: int, *, needs_gap: bool) -> Reading[bool]:
        scanner = self._scanner
        gap = yield from scanner.look_ahead(SPACE, skip, MAX_GAP_CHARS)
        skip += len(gap)
        if not (yield from scanner.sees_any((self._tags.first, *self._markers), skip)):
            return not (yield from scanner.peek(skip))
        is_plain = not self._quotes.is_in_string and bool(gap or not needs_gap)
        return is_plain or (yield from self._sees_only_markers(skip))

    def _sees_next_key(self, skip: int) -> Reading[bool]:
        first = self._tags.first
        if not (yield from self._scanner.sees(first, skip)):
            return False
        return (yield from self._scanner.look_ahead(KEY, skip + len(first), _MAX_KEY_CHARS)) in self._unused_keys

    def _sees_only_markers(self, skip: int) -> Reading[bool]:
        """Return whether the rest of the text only closes the call."""
        scanner = self._scanner
        for _ in self._markers:
            if not (marker := (yield from scanner.sees_any(self._markers, skip))):
                return False
            skip += len(marker) + len((yield from scanner.look_ahead(SPACE, skip + len(marker), MAX_GAP_CHARS)))
            if not (yield from scanner.peek(skip)):
                return True
        return False
