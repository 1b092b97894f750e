"""Streaming tool call parser: splits generated text into content and calls, however the text is chunked.

A call is emitted as soon as its name is known and its arguments have begun. Until then it is held, and if it turns
out not to be a call it becomes content, so no text is lost. If the output is truncated while the held text may still
become a call, that text is dropped: it is markup, not content.
"""

import re

from engine_wire.text.thoughts import ReasoningFormat

from ..events import Text, ToolCall
from ..reasoning.scanning import may_begin
from .call_format import CallFormat
from .output import Output
from .scanner import Reading, Scanner, all_but


class CallReader:
    def __init__(self, form: CallFormat, output: Output, thoughts: ReasoningFormat, *, is_parallel: bool) -> None:
        self._form = form
        self._output = output
        self._thoughts = thoughts
        self._is_parallel = is_parallel
        self._scanner = Scanner()
        # Text that starts no marker. Whitespace at its end stays, since that before a call is dropped.
        starts = re.escape("".join(each[0] for each in (*form.openers, *thoughts.starts)))
        self._words = re.compile(rf"[^{starts}]*[^{starts}\s]")
        self._is_after_opener = self._is_in_thought = False
        self._reading = self._read()

    @property
    def is_in_arguments(self) -> bool:
        """Whether the text ends inside the arguments of a call that is returned."""
        return self._output.is_in_arguments and (self._is_parallel or self._output.num_calls == 1)

    def push(self, text: str, *, is_last: bool = False, cut_before: str | None = None) -> list[Text | ToolCall]:
        """Parse more text. If the output was truncated, `cut_before` is what is known of the text that would follow."""
        self._scanner.feed(text)
        self._scanner.has_ended |= is_last and cut_before is None
        next(self._reading, None)
        if is_last and cut_before is not None:
            self._cut(cut_before)
        pieces = self._output.pop_pieces()
        return [each for each in pieces if self._is_parallel or isinstance(each, Text) or not each.index]

    def _cut(self, following: str) -> None:
        scanner = self._scanner
        if self._output.is_in_arguments:
            scanner.cut_off = following  # a stop string may be the call's closing tag
            next(self._reading, None)
            if self._output.is_in_arguments and self._form.arguments.is_json:
                self._output.add_arguments(scanner.unread)
        elif not self._is_markup(held := scanner.claim(), scanner.unread, following):
            self._output.add_content(held + scanner.unread)

    def _is_markup(self, held: str, unread: str, following: str) -> bool:
        """Return whether the end of a truncated text is, or may be, part of a call."""
        form, follows_call, ahead = self._form, self._output.follows_call, unread + following
        if self._is_in_thought:
            return False
        if self._is_after_opener or (follows_call and (held.strip() or not unread)):
            return True
        if held.strip():
            return form.may_begin_call(held + ahead, self._output.signatures)
        markers = form.markers if follows_call else form.openers
        return bool(unread) and not unread.isalpha() and may_begin(ahead, markers)

    def _read(self) -> Reading[None]:
        form, scanner, output = self._form, self._scanner, self._output
        may_call = not form.needs_marker
        while True:
            yield from scanner.skip_space()
            if not (yield from scanner.peek()):
                break
            if output.follows_call and (yield from scanner.accept(*form.closers)):
                scanner.claim()
                may_call = self._is_after_opener = False
            elif opener := (yield from scanner.accept(*form.openers)):
                may_call = self._is_after_opener = True
                output.follows_marker |= opener == form.marker
            elif (yield from scanner.accept(*self._thoughts.starts)):
                yield from self._pass_thought()
                self._is_after_opener = False
            elif may_call:
                if not (yield from form.read(scanner, output)):
                    output.add_content(scanner.claim())
                may_call = self._is_after_opener = False
            else:
                if not (yield from scanner.take_some(self._words)):
                    scanner.take(1)
                output.add_content(scanner.claim())
        if (rest := scanner.claim()).strip() or not output.follows_call:
            output.add_content(rest)

    def _pass_thought(self) -> Reading[None]:
        """Emit a thought that no reasoning parser took as content. A call in it does not count."""
        scanner, ends, self._is_in_thought = self._scanner, self._thoughts.ends, True
        plain = all_but(each[0] for each in ends)
        while (yield from scanner.peek()) and not (yield from scanner.accept(*ends)):
            if not (yield from scanner.take_some(plain)):
                scanner.take(1)
            self._output.add_content(scanner.claim())
        self._output.add_content(scanner.claim())
        self._is_in_thought = False
