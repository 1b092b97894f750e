"""What a tool call format declares, and how calls in it are written and read."""

import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from .arguments.base import ArgumentSyntax
from .arguments.plain_json import JSON
from .output import Output
from .scanner import Reading, Scanner
from .value_types import Signature

SAMPLE_NAME = "sample_tool"  # the function that is called in the sample of a template's output
ID_LENGTH = 9  # Mistral's templates reject any id but nine letters and digits
NAME, NUMBER = "{name}", "{number}"
NAME_CHARACTERS = re.compile(r"[\w.:/\ufffd-]+")  # U+FFFD is a character that a cut has split


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A syntax for calls: `begin`, then each call's `head`, `space` and arguments with `between` them, then `end`."""

    name: str
    written_as: str = ""  # a regex that finds a call of SAMPLE_NAME in a prompt
    asked_as: str = ""  # a regex that finds the instructions of a template that cannot write calls

    begin: str  # up to the last opener
    head: str  # has NAME, and NUMBER if a conversation's calls are counted
    space: str = ""
    arguments: ArgumentSyntax = JSON
    between: str
    end: str

    openers: tuple[str, ...]  # a call may follow each. The first is the marker.
    closers: tuple[str, ...] = ()  # dropped after a call
    tokens: tuple[str, ...]  # the markup for which the family's tokenizer has tokens
    needs_marker: bool = True  # otherwise a reply that starts like a call is one
    numbered_id: str = ""  # has NAME and NUMBER, if the template shows a call by such an id
    has_tool_role: bool = False  # the model knows results by their role, even if its template cannot write calls

    # These concern only grammars.
    before: str = ""  # whitespace that may come before `begin`
    answer_begin: str = ""  # starts a reply that has no calls
    is_single: bool = False  # a call ends the reply
    is_prefilled: bool = False  # `begin` and `head` end where a token would, so a prompt may end there
    variants: tuple["CallFormat", ...] = ()  # other `begin`s and `head`s that the model may choose

    @property
    def marker(self) -> str:
        return self.openers[0]

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.openers, *self.closers)

    def opening(self, name: str, number: int = 0) -> str:
        return self.head.replace(NUMBER, str(number)).replace(NAME, name)

    def new_id(self, name: str, number: int) -> str:
        return self.numbered_id.replace(NUMBER, str(number)).replace(NAME, name) or secrets.token_hex()[:ID_LENGTH]

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Format (name, arguments) pairs as tool calls."""
        numbered = enumerate(calls)
        texts = (self.opening(name, n) + self.space + self.arguments.write(each) for n, (name, each) in numbered)
        return self.begin + self.between.join(texts) + self.end

    def unfinished_call(self, text: str) -> str:
        """Return the end of the text from its last marker on, unless those calls are closed."""
        _, marker, rest = text.rpartition(self.marker)
        return marker + rest if marker and not (self.closers and self.closers[-1] in rest) else ""

    def read(self, scanner: Scanner, output: Output) -> Reading[bool]:
        """Read what follows an opener, and return whether it was a call. If not, what was taken becomes content."""
        name = yield from self.read_head(scanner)
        if not output.may_call(name):
            return False
        yield from scanner.skip_space()
        return (yield from self.read_arguments(name, scanner, output))

    def read_head(self, scanner: Scanner) -> Reading[str]:
        """Read `head`, with any whitespace between its parts. Return the name, or "" if something else comes."""
        before, _, after = self.head.partition(NAME)
        if not (yield from scanner.expect(before)):
            return ""
        name = yield from scanner.take_all(NAME_CHARACTERS)
        return name if name and (yield from scanner.expect(after)) else ""

    def read_arguments(self, name: str, scanner: Scanner, output: Output) -> Reading[bool]:
        is_empty = bool((yield from scanner.sees_any(self.closers)))
        if not is_empty and not (yield from scanner.sees(self.arguments.first)):
            return False
        scanner.claim()
        output.open_call(name, "{}" if is_empty else "{")
        if not is_empty:
            output.is_in_arguments = True
            yield from self.arguments.read(scanner, output, output.signatures.get(name, Signature()), self.markers)
            output.is_in_arguments = False
        return True

    def may_begin_call(self, text: str, names: Collection[str]) -> bool:
        """Return whether a truncated reply, in which no opener came, may be the start of a call."""
        return False
