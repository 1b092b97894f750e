"""The reasoning parser of gpt-oss, whose reply is a series of messages, each with a header that names a channel.

Those on the channel `analysis` are thoughts. One that is addressed to a function keeps its header, for the tool call
parser. The others are the answer.
"""

import re

from ..events import Text
from .reader import ThoughtReader
from .scanning import Trimmer, may_begin

_ROLE, _BODY, _END = "<|start|>assistant", "<|message|>", "<|end|>"
_HEADER_STARTS = (_ROLE, "<|channel|>", "<|constrain|>", _BODY, "to=")
_MAX_HEADER_CHARS = 512
# A built-in tool, such as the browser, is called on the channel analysis. None is offered, so that is only a thought.
_CALL = re.compile(r"to=functions\.|^(?!.*<\|channel\|>analysis).*to=", re.DOTALL)


class HarmonyReader(ThoughtReader):
    def _read_start(self) -> bool:
        """Read a header. Text that cannot be one is an answer."""
        start = self._unread[:_MAX_HEADER_CHARS]
        header, body_marker, _ = start.partition(_BODY)
        if not may_begin(start.lstrip(), _HEADER_STARTS) or (not body_marker and len(start) == _MAX_HEADER_CHARS):
            self._step = self._read_answer
            return True
        if not body_marker:
            return False
        self._unread, self._step = self._unread[len(header) + len(_BODY) :], self._read_answer
        if _CALL.search(header):
            self._pieces.append(Text(header.rpartition(_ROLE)[2] + _BODY))
        elif "<|channel|>analysis" in header:
            self._step, self._trimmer = self._read_thought, Trimmer()
        return True

    def _read_thought(self) -> bool:
        text, has_ended = self._read_until(*self._form.ends)
        self._think(text)
        if has_ended:
            self._step = self._read_start
        return has_ended

    def _read_answer(self) -> bool:
        text, has_ended = self._read_until(_END, _ROLE)
        self._pieces.append(Text(text))
        if has_ended:
            self._step = self._read_start
        return has_ended

    def _finish(self, cut_before: str | None) -> None:
        if self._step == self._read_start:
            if cut_before is None and not self._unread.lstrip().startswith(_HEADER_STARTS[:-1]):
                self._pieces.append(Text(self._unread))
        elif not (self._unread.startswith(_END) or self._is_cut_marker(cut_before, _END, _ROLE)):
            if self.is_reasoning:
                self._think(self._unread)
            else:
                self._pieces.append(Text(self._unread))
