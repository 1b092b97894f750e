"""The input of the tool call parser: text that arrives in chunks, read as if it were all there.

A parser is a generator, which yields when it needs text that has not come. So what it decides cannot depend on the
chunks. It looks only a short way ahead and never goes back, so its work is linear in the text.
"""

import re
from collections.abc import Generator, Iterable
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]

SPACE = re.compile(r"\s+")
MAX_GAP_CHARS = 32  # the most whitespace between two tags that a parser looks past


class Scanner:
    def __init__(self) -> None:
        self.held: list[str] = []  # taken, and not yet claimed as content or as part of a call
        self.has_ended = False
        self.cut_off = ""  # what would have followed a truncated text. `sees` sees it, and nothing can take it.
        self._text = ""
        self._at = 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text, self._at = self.unread + text, 0

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        self.held.append(taken)
        return taken

    def claim(self) -> str:
        """Return the text taken since the last claim."""
        held, self.held = self.held, []
        return "".join(held)

    def peek(self, skip: int = 0) -> Reading[str]:
        """Return the next character after `skip` others, or "" at the end."""
        while self._at + skip >= len(self._text) and not self.has_ended:
            yield
        return self._text[self._at + skip : self._at + skip + 1]

    def sees(self, literal: str, skip: int = 0) -> Reading[bool]:
        while True:
            start = self._at + skip
            ahead = self._text[start : start + len(literal)]
            ahead += self.cut_off[max(0, start - len(self._text)) :][: len(literal) - len(ahead)]
            if ahead == literal or self.has_ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def sees_any(self, literals: Iterable[str], skip: int = 0) -> Reading[str]:
        """Return the first of the literals that comes next, or ""."""
        for literal in literals:
            start = self._at + skip
            is_here = start + len(literal) <= len(self._text)  # most often, and then no generator is needed
            if self._text.startswith(literal, start) if is_here else (yield from self.sees(literal, skip)):
                return literal
        return ""

    def look_ahead(self, characters: re.Pattern[str], skip: int, limit: int) -> Reading[str]:
        """Return the run of these characters that comes after `skip` others, without taking it."""
        while True:
            start = self._at + skip
            run = match[0] if (match := characters.match(self._text, start, start + limit)) else ""
            if len(run) == limit or start + len(run) < len(self._text) or self.has_ended or self.cut_off:
                return run
            yield

    def accept(self, *literals: str) -> Reading[str]:
        """Take the first of the literals that comes next, and return it, or ""."""
        literal = yield from self.sees_any(literals)
        self.take(len(literal))
        return literal

    def expect(self, phrase: str) -> Reading[bool]:
        """Take the words and tags of a phrase, with any whitespace before each. Return whether all were there."""
        for word in phrase.replace("><", "> <").split():
            yield from self.skip_space()
            if not (yield from self.accept(word)):
                return False
        return True

    def take_some(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Wait for one character, and take what the pattern matches of the text so far."""
        yield from self.peek()
        match = pattern.match(self._text, self._at)
        return self.take(len(match[0])) if match else ""

    def take_all(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take a whole run of these characters."""
        parts = []
        while part := (yield from self.take_some(characters)):
            parts.append(part)
        return "".join(parts)

    def skip_space(self) -> Reading[None]:
        while self._at < len(self._text) or not (self.has_ended or self.cut_off):
            if not (yield from self.take_some(SPACE)):
                return


def all_but(characters: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"[^{''.join(map(re.escape, sorted(characters)))}]+")
