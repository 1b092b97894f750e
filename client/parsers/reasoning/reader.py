"""Streaming reasoning parser: splits a reply into its thought and the rest, however the text is chunked.

A thought opens only at the start of the reply, or straight after another. Later on, a marker is text like any other,
so an answer or a call's arguments may quote one.
"""

from abc import ABC, abstractmethod

from engine_wire.text.thoughts import ReasoningPlan

from ..events import Reasoning, Text
from .scanning import Trimmer, may_begin, slices, split_at_marker


class ThoughtReader(ABC):
    """A state machine. Its state is `_step`, which reads what it can of `_unread`, and says whether to go on."""

    def __init__(self, plan: ReasoningPlan) -> None:
        self._form, self._phase = plan.form, plan.phase
        self._unread = ""
        self._pieces: list[Text | Reasoning] = []
        self._trimmer = Trimmer(has_begun=plan.phase == "thinking")
        steps = {"opened": self._read_thought, "thinking": self._read_thought, "answering": self._read_answer}
        self._step = steps.get(plan.phase, self._read_start)

    @property
    def is_reasoning(self) -> bool:
        return self._step == self._read_thought

    def push(self, text: str, *, is_last: bool = False, cut_before: str | None = None) -> list[Text | Reasoning]:
        """Parse more text. If the output was truncated, `cut_before` is what is known of the text that would follow."""
        for part in slices(text):
            self._unread += part
            while self._unread and self._step():
                pass
        if is_last:
            self._finish(cut_before)
        pieces, self._pieces = self._pieces, []
        return pieces

    @abstractmethod
    def _read_start(self) -> bool:
        """Read where a thought may open."""

    @abstractmethod
    def _read_thought(self) -> bool: ...

    @abstractmethod
    def _read_answer(self) -> bool: ...

    @abstractmethod
    def _finish(self, cut_before: str | None) -> None:
        """Emit what is held, unless it may be a marker that was cut short."""

    def _read_until(self, *markers: str) -> tuple[str, bool]:
        """Return the text that precedes a marker for certain, and whether the marker has come."""
        text, marker, self._unread = split_at_marker(self._unread, markers)
        return text, bool(marker)

    def _think(self, text: str) -> None:
        self._pieces.append(Reasoning(self._trimmer.push(text)))

    def _is_cut_marker(self, cut_before: str | None, *markers: str) -> bool:
        return cut_before is not None and may_begin(self._unread + cut_before, markers)


class MarkerReader(ThoughtReader):
    """Reads a thought between two markers, such as <think> and </think>."""

    def __init__(self, plan: ReasoningPlan) -> None:
        super().__init__(plan)
        self._has_thought = False
        self._spaces: list[str] = []  # part of the answer, unless a marker follows
        self._answer_trimmer = Trimmer(plan.form.padding)
        self._may_repeat_start = plan.phase == "opened"  # models write the marker again that ends their prompt

    @property
    def _openers(self) -> tuple[str, ...]:
        """An end marker is among them, since models repeat one that the prompt has, or skip the start."""
        form = self._form
        return *form.starts, *form.ends, *([form.answer_start] if form.answer_start and self._has_thought else [])

    def _read_start(self) -> bool:
        text = self._unread.lstrip()
        self._spaces.append(self._unread[: len(self._unread) - len(text)])
        self._unread = text
        if marker := next(filter(text.startswith, self._openers), None):
            self._unread, self._spaces, self._has_thought = text[len(marker) :], [], True
            if marker in self._form.starts:
                self._step, self._trimmer = self._read_thought, Trimmer()
            elif marker == self._form.answer_start:
                self._step = self._read_enclosed_answer
        elif may_begin(text, self._openers):
            return False
        else:
            self._begin_answer()
        return True

    def _begin_answer(self) -> None:
        spaces = "".join(self._spaces)
        self._pieces.append(Text(spaces.lstrip(self._form.padding) if self._has_thought else spaces))
        self._step = self._read_answer

    def _read_thought(self) -> bool:
        if self._may_repeat_start:
            self._unread = text = self._unread.lstrip()
            marker = next(filter(text.startswith, self._form.starts), "")
            if not marker and may_begin(text, self._form.starts):
                return False
            self._unread, self._may_repeat_start = text[len(marker) :], False
        text, has_ended = self._read_until(*self._form.ends)
        self._think(text)
        if has_ended:
            self._step, self._has_thought = self._read_start, True
        return has_ended

    def _read_enclosed_answer(self) -> bool:
        text, has_ended = self._read_until(self._form.answer_end)
        self._pieces.append(Text(self._answer_trimmer.push(text)))
        if has_ended:
            self._step = self._read_start
        return has_ended

    def _read_answer(self) -> bool:
        self._pieces.append(Text(self._unread))
        self._unread = ""
        return False

    def _finish(self, cut_before: str | None) -> None:
        if self.is_reasoning:
            self._think("" if self._is_cut_marker(cut_before, *self._form.ends) else self._unread)
        elif self._step == self._read_enclosed_answer:
            if not self._is_cut_marker(cut_before, self._form.answer_end):
                self._pieces.append(Text(self._answer_trimmer.push(self._unread)))
        elif self._step == self._read_start:
            is_expected = self._phase != "closed" and bool(self._unread)
            if not (is_expected and self._is_cut_marker(cut_before, *self._openers)):
                self._begin_answer()
                self._read_answer()
